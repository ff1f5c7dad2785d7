"""The example on which a command runs the model: from `--input`, from the builder, or from annotations."""

import inspect
import re
import warnings
from collections.abc import Callable, Sequence

from torch import Tensor

from fx_passes._cli.targets import failure_text
from fx_passes._cli.terminal import UsageError
from fx_passes._doctor.examination import Inputs, Model, fails_at_every_size, failure_on, function_of
from fx_passes._sandbox.arguments import CallArguments
from fx_passes._sandbox.examples import example_from_annotations, example_tensors
from tensorlike import Spec, SpecError, checked
from tensorlike._internal import contract_of, signature_of


class NoExampleError(UsageError):
    """Neither the user nor the model says what the inputs are."""


def inputs_for(model: Model, texts: Sequence[str], built: CallArguments | None) -> Inputs:
    if texts and built is not None:
        raise UsageError("the target gives its own example, so it takes no --input")
    if texts:
        return _from_texts(model, texts)
    if built is not None:
        return Inputs(built, _specs_of(model, built))
    return _from_annotations(model)


def own_failure(model: Model, inputs: Inputs) -> Exception | None:
    """What the model raises through a fault of its own. If the inputs are to blame, that is misuse."""
    error = failure_on(model, inputs.call)
    if error is None or inputs.are_annotated or fails_at_every_size(model, inputs):
        return error
    given = ", ".join(f"{name}={spec}" for name, spec in inputs.specs.items()) or "its example"
    raise UsageError(f"the model fails on {given}: {failure_text(error)}") from error


def _from_annotations(model: Model) -> Inputs:
    forward: Callable[..., object] = function_of(model)
    is_checked = contract_of(forward) is not None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about annotations that cannot be read; the error covers those
            if not is_checked and (inspect.ismethod(forward) or inspect.isfunction(forward)):
                forward = checked(forward)
            call = example_from_annotations(forward)
    except SpecError as error:
        reason = str(error).partition("\n")[0].removesuffix("; pass example inputs").replace("@checked ", "")
        raise NoExampleError(f'{reason}; give each input\'s shape, as in --input "4 8"') from None
    contract = contract_of(forward)
    if is_checked or contract is None:
        return Inputs(call, {}, are_annotated=True)
    specs = _specs_of(model, call)
    written = {name: contract.patterns().get(name) for name in specs}
    if not any("{" in str(text) for text in written.values()):  # their names say more than the sizes drawn
        specs.update({name: Spec.parse(text) for name, text in written.items() if isinstance(text, str)})
    return Inputs(call, specs, are_annotated=True)


def _from_texts(model: Model, texts: Sequence[str]) -> Inputs:
    specs: dict[str, Spec] = {}
    for position, text in enumerate(texts):
        named = re.fullmatch(r"\s*([^\W\d]\w*)\s*=(.*)", text, re.DOTALL)
        if named and named[1] in specs:
            raise UsageError(f"--input gives {named[1]} twice")
        try:
            specs[named[1] if named else str(position)] = _spec(named[2] if named else text)
        except SpecError as error:
            raise UsageError(f"--input {text!r}: {str(error).splitlines()[0]}") from None
    try:
        tensors = example_tensors(specs)
    except (SpecError, RuntimeError, AssertionError) as error:  # torch's, for a missing device or memory
        raise UsageError(f"cannot make the inputs: {str(error).splitlines()[0]}") from None
    args = tuple(tensors[key] for key in specs if key.isdecimal())
    call = CallArguments(args, {key: tensors[key] for key in specs if not key.isdecimal()})
    spec_of = {id(tensors[key]): spec for key, spec in specs.items()}
    given = _by_name(model, call).items()
    return Inputs(call, {name: spec_of[id(value)] for name, value in given if id(value) in spec_of})


def _spec(text: str) -> Spec:
    """From a Spec's own text, or from sizes with perhaps a dtype before or after them."""
    if "[" in text:
        spec = Spec.parse(text)
    else:
        words = text.replace(":", " ").split()
        dtypes = [word for word in words if _is_dtype(word)]
        if len(dtypes) > 1:
            raise SpecError("a tensor has one dtype")
        spec = Spec(" ".join(word for word in words if word not in dtypes), dtype=dtypes or None)
    return spec if "dtype" in spec.options else spec.replace(dtype="f32")


def _is_dtype(word: str) -> bool:
    try:
        Spec(dtype=word)
    except SpecError:
        if re.fullmatch(r"(torch\.)?(b?float|u?int|complex)\d*", word):  # meant as one, not as an axis
            raise
        return False
    return True


def _by_name(model: Model, call: CallArguments) -> dict[str, object]:
    try:
        return call.by_name(function_of(model))
    except TypeError as error:
        name, names = getattr(model, "__name__", "forward"), signature_of(function_of(model)).parameters
        raise UsageError(f"the inputs do not fit {name}({', '.join(names)}): {error}") from None


def _specs_of(model: Model, call: CallArguments) -> dict[str, Spec]:
    tensors = {name: value for name, value in _by_name(model, call).items() if isinstance(value, Tensor)}
    return {name: Spec(tuple(tensor.shape), dtype=tensor.dtype) for name, tensor in tensors.items()}
