"""The inputs on which a module is exported: the user's, or else made from what the graph knows."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule

from fx_passes._lowering.inputs import InputFacts, nested
from fx_passes._lowering.torch_private import Path, map_leaves, map_tensors, tensors_by_path
from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.arguments import CallArguments
from fx_passes._sandbox.examples import example_tensors
from fx_passes._sandbox.harness import Harness
from fx_passes._sandbox.outlines import EXAMPLE
from fx_passes._sandbox.state.structures import require_small
from tensorlike import Spec, SpecError

_REMEDY = "pass an example, as in export(traced, path, (x,))"


class Inputs(NamedTuple):
    """The arguments of one call by name, and what the guards say of the tensors among them."""

    bound: inspect.BoundArguments
    facts: dict[Path, InputFacts]

    @property
    def tensors(self) -> dict[Path, Tensor]:
        return tensors_by_path(dict(self.bound.arguments))

    @property
    def call(self) -> CallArguments:
        return CallArguments(self.bound.args, self.bound.kwargs)

    def with_tensors(self, values: Mapping[Path, object]) -> "Inputs":
        arguments = map_leaves(lambda path, leaf: values.get(path, leaf), dict(self.bound.arguments))
        return self._replace(bound=inspect.BoundArguments(self.bound.signature, arguments))

    def copy(self) -> "Inputs":
        return self.with_tensors({path: tensor.clone() for path, tensor in self.tensors.items()})

    def given_to(self, function: Callable[..., object]) -> object:
        args, kwargs = self.copy().call
        return function(*args, **kwargs)

    def __str__(self) -> str:
        specs = {path: Spec(tuple(tensor.shape), dtype=tensor.dtype) for path, tensor in self.tensors.items()}
        return ", ".join(f"{name_of(path)}={spec}" for path, spec in specs.items())


def name_of(path: Path) -> str:
    return "_".join(map(str, path))


def example_for(
    traced: GraphModule,
    harness: Harness,
    facts: dict[Path, InputFacts],
    args: Sequence[object] | None,
    kwargs: dict[str, object] | None,
) -> Inputs:
    """Inputs that the module accepts."""
    signature = inspect.signature(traced.forward)
    if starred := [name for name, parameter in signature.parameters.items() if parameter.kind in STARS]:
        raise SpecError(f"a file has fixed inputs, unlike *{starred[0]}; trace a function that names them")
    if args is not None or kwargs is not None:
        given = _inputs(signature, _bound(signature, () if args is None else args, kwargs or {}), facts)
        with harness.isolated():
            given.given_to(traced)  # a bad example gets the module's own error
        return given
    made = _inputs(signature, _drawn(traced, signature, facts), facts)
    for inputs in _with_plainer_values(made):
        if harness.accepts(inputs.call):
            return inputs
    try:
        with harness.isolated():
            made.given_to(traced)
    except Exception as error:
        raise SpecError(f"the module rejects the example made for it, {made}; {_REMEDY}\n{error}") from error
    return made  # it draws at random, and rejects only some draws


def _bound(signature: inspect.Signature, args: object, kwargs: object) -> Mapping[str, object]:
    if not isinstance(args, (tuple, list)) or hasattr(args, "_fields"):
        raise SpecError(f"args must be a tuple of arguments, such as (x,), got {type(args).__name__}")
    if not isinstance(kwargs, dict):
        raise SpecError(f"kwargs must be a dict of keyword arguments, got {type(kwargs).__name__}")
    for name, value in [*((f"args[{at}]", each) for at, each in enumerate(args)), *kwargs.items()]:
        require_small(value, name)
        try:
            tensors_by_path(value)
        except RecursionError:
            raise SpecError(f"{name} holds itself, and the input of a file cannot") from None
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise SpecError(f"the example does not fit forward{signature}: {error}") from None


def _inputs(
    signature: inspect.Signature, values: Mapping[str, object], facts: dict[Path, InputFacts]
) -> Inputs:
    """Its tensors are copies, since export would take two that are one object for one input."""
    copies = map_tensors(lambda tensor: tensor.detach().clone(), dict(values))
    bound = inspect.BoundArguments(signature, copies)
    bound.apply_defaults()
    by_identity = {id(_at(bound.arguments, path)): known for path, known in facts.items()}
    tensors = tensors_by_path(dict(bound.arguments)).items()
    return Inputs(bound, {path: by_identity[id(each)] for path, each in tensors if id(each) in by_identity})


def _at(value: Any, path: Path) -> object:
    """A graph may reach a named tuple's item by its index or by its name."""
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(key, int):
            value = value[key] if isinstance(value, (tuple, list)) and key < len(value) else None
        else:
            value = getattr(value, str(key), None)
    return value


def _drawn(
    traced: GraphModule, signature: inspect.Signature, facts: dict[Path, InputFacts]
) -> Mapping[str, object]:
    outline: Any = traced.meta.get(EXAMPLE)
    if outline is None:
        weight = next(
            (tensor for tensor in traced.parameters() if tensor.is_floating_point()), torch.empty(0)
        )
        optional = {name for name, parameter in signature.parameters.items() if parameter.default is None}
        stated = {path: known for path, known in facts.items() if path[0] not in optional or known.shapes()}
        outline = nested({path: _metadata(path, known, weight) for path, known in stated.items()})
    for name, parameter in signature.parameters.items():
        if name not in outline and parameter.default is Parameter.empty:
            raise _unknown((name,))
    specs: dict[str, Spec] = {}

    def note(path: Path, leaf: object) -> None:
        if isinstance(leaf, Spec):
            rules = [spec.options() for spec in facts[path].specs] if path in facts else []
            options = {name: option for each in rules for name, option in each.items() if name != "optional"}
            if isinstance(options.get("index"), str):  # its size is another guard's, and 0 fits any
                options["index"] = 1
            specs[name_of(path)] = Spec(**{**options, **leaf.options})

    try:
        map_leaves(note, outline)
        tensors = example_tensors({f"t{n}": spec for n, spec in enumerate(specs.values())}).values()
    except SpecError as error:
        raise SpecError(f"cannot make an example from the guards; {_REMEDY}\n{error}") from error
    found = iter(tensors)
    return cast(
        Mapping[str, object], map_leaves(lambda _, x: next(found) if isinstance(x, Spec) else x, outline)
    )


def _metadata(path: Path, facts: InputFacts, weight: Tensor) -> Spec:
    """The shape, dtype and device for an input. Where the guards are silent, it is like the weights."""
    if facts.inferred.shape is not None:
        shape = [size if isinstance(size, int) else _axis_text(size) for size in facts.inferred.shape]
    elif shapes := facts.shapes():
        axes = max(shapes, key=lambda shape: shape.variadic is None).axes()
        shape = ["_" if "{" in axis.text else axis.text for axis in axes]
    else:
        raise _unknown(path)
    dtypes = next((spec.dtypes for spec in facts.specs if spec.dtypes), None) or facts.inferred.dtype
    device = next((spec.device for spec in facts.specs if spec.device), weight.device)
    is_plain = all(spec.rules is None for spec in facts.specs) or weight.dtype != torch.get_default_dtype()
    return Spec(tuple(shape), dtype=dtypes or (weight.dtype if is_plain else None), device=device)


def _axis_text(size: str) -> str:
    """The analysis writes a size as Python would, which is mostly the grammar of shapes too."""
    with contextlib.suppress(SpecError):
        return str(Spec(size.replace(" ", "")).options["shape"])
    return "_"


def _unknown(path: Path) -> SpecError:
    return SpecError(f"no guard gives the shape of the input {name_of(path)!r}; add one, or {_REMEDY}")


def _with_plainer_values(inputs: Inputs) -> Iterator[Inputs]:
    """The inputs, and then some for a module that limits its values in a way that no Spec states."""
    yield inputs
    tensors = inputs.tensors
    free = [path for path in tensors if path not in inputs.facts or not inputs.facts[path].has_rules]
    changes: list[Callable[[Tensor], Tensor]] = [torch.sigmoid, torch.zeros_like, torch.ones_like]
    for change, paths in itertools.product(changes, (free, list(tensors))):
        yield inputs.with_tensors({path: change(tensors[path]).to(tensors[path]) for path in paths})
