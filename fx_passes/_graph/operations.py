"""The table of facts about torch's operations: which read metadata, allocate, give views, write and draw.

`traits_of` looks an operation up by its name, which a function, a method and an ATen operator share.
`schema_traits` reads one overload of an ATen operator, for those who see it run.
"""

import enum
import functools
import operator
import re
from typing import Any, NamedTuple

import torch

from fx_passes._runtime.in_place import FORMS
from fx_passes._torch_private.execution import OPERATOR_TYPES, Operator, operator_arguments


class Measure(enum.Enum):
    """What a read of metadata gives. Each value lists the attributes and methods that read it."""

    SHAPE = "shape size"
    RANK = "ndim dim ndimension"
    COUNT = "numel nelement"
    LENGTH = "len"
    DTYPE = "dtype"
    DEVICE = "device"
    FLAG = "is_cuda is_cpu is_floating_point is_complex"  # of the dtype or the device
    OTHER = "layout stride is_contiguous element_size requires_grad"


class Result(enum.Enum):
    """Whose memory a result has. Each value lists the operations, without the `2d` of `conv2d`.

    Schemas cannot supply this: `dropout`, `einsum`, `type_as`, `dequantize` and `_unsafe_view` declare a new
    result and may return their input. So an operation allocates only if it is named here, or in `FORMS`.
    """

    NO_TENSOR = "device dim dtype is_contiguous is_floating_point item ndim numel shape size stride tolist"
    NEW_TENSOR = """adaptive_avg_pool addmm amax amin arange argmax argmin avg_pool baddbmm batch_norm
        bilinear bmm cat clone concat conv conv_transpose convolution cumsum embedding empty empty_like eq
        flip full full_like gather ge glu group_norm gt index_select instance_norm interpolate layer_norm le
        linear log_softmax logsumexp lt matmul mean mm ne new_empty new_full new_ones new_zeros normalize
        one_hot ones ones_like pad prelu prod rand rand_like randn randn_like repeat rms_norm roll rsub
        scaled_dot_product_attention softmax stack std sum tril triu upsample var zeros zeros_like"""
    NEW_TENSORS = "adaptive_max_pool gru gru_cell lstm lstm_cell max max_pool min sort topk"
    VIEW = """T bfloat16 contiguous detach double expand expand_as flatten float half long mT narrow permute
        reshape reshape_as select squeeze t to transpose type_as unflatten unsqueeze view view_as"""
    ARGUMENT = "cpu cuda data getitem identity int setitem"  # or a part of one; ATen has no such operators


MEASURES: dict[str, Measure] = {name: measure for measure in Measure for name in measure.value.split()}
RESULTS: dict[str, Result] = {
    **{name: result for result in Result for name in result.value.split()},
    **{form.partition(".")[2]: Result.NEW_TENSOR for form in FORMS},
}
IN_PLACE_OPERATORS: frozenset[str] = frozenset(
    name.strip("_") for name in vars(operator) if name.startswith("__i") and f"__{name[3:]}" in vars(operator)
)
# Functions that make a tensor from sizes, given as a tuple or one by one; from any numbers; and from data.
SIZE_FACTORIES: frozenset[str] = frozenset({"empty", "ones", "rand", "randn", "zeros"})
FACTORIES: frozenset[str] = SIZE_FACTORIES | {"arange", "eye", "full", "linspace", "randint"}
CONVERTERS: frozenset[str] = frozenset({"as_tensor", "asarray", "from_numpy", "tensor"})
_OF_LAYERS: dict[str, str] = {name.replace("_", ""): name for name in RESULTS}
# NumPy's `sort` and `put` write, though torch's do not.
_QUIET_WRITERS = r"batch_norm|instance_norm|^embedding|^rrelu|^sort$|^put$|^[sd]e[tl]item$|obs_fake_quant"
_UNTAGGED_DRAWS = r".*dropout.*|gumbel_softmax|rrelu_?|rsample|fractional_max_pool.*"
_SOUNDS_RANDOM = r"rand|dropout|bernoulli|multinomial|normal$|poisson|sample|gumbel|rrelu|attention"
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")


class Traits(NamedTuple):
    """The facts about one operation. For an unknown name they claim nothing."""

    measure: Measure | None
    result: Result | None
    is_operator: bool  # ATen has it, so its result holds nothing but new memory and its arguments'
    is_in_place: bool  # by its name, as `add_` is
    writes_quietly: bool  # it may write, although neither its name nor an option says so
    reshapes: bool  # it changes a shape in place, as `unsqueeze_` does
    draws: bool  # it uses the random generator
    may_draw: bool  # or its name suggests so, for those who must err towards yes

    @property
    def allocates(self) -> bool:
        return self.result in (Result.NEW_TENSOR, Result.NEW_TENSORS)


@functools.lru_cache(maxsize=4096)
def traits_of(name: str, is_layer: bool = False) -> Traits:
    """The facts about a function, method or attribute, or about the layer with this name in lower case."""
    stem = re.sub(r"[123]d$", "", name)
    stem = _OF_LAYERS.get(stem, stem) if is_layer else stem
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    tags = {tag for overload in overloads_of(packet) for tag in overload.tags}
    draws = torch.Tag.nondeterministic_seeded in tags or re.fullmatch(_UNTAGGED_DRAWS, name) is not None
    return Traits(
        measure=MEASURES.get(name),
        result=RESULTS.get(stem),
        is_operator=hasattr(torch.ops.aten, stem),
        is_in_place=name.endswith("_") and not name.endswith("__"),
        writes_quietly=re.search(_QUIET_WRITERS, name.strip("_")) is not None,
        reshapes=name.endswith("_") and torch.Tag.inplace_view in tags,
        draws=draws,
        may_draw=draws or re.search(_SOUNDS_RANDOM, name) is not None,
    )


def overloads_of(target: Any) -> list[Operator]:
    """The overloads of an operator such as `aten.add`, or the one that `target` is; else none."""
    if hasattr(target, "overloads"):
        return [getattr(target, name) for name in target.overloads()]
    return [target] * isinstance(target, OPERATOR_TYPES)


class SchemaTraits(NamedTuple):
    """What one overload of an operator does besides returning a result."""

    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    only_if: int | None  # the position of batch norm's `training`
    reshapes: bool
    draws: bool
    uninitialised: bool


@functools.cache
def schema_traits(overload: Operator) -> SchemaTraits:
    arguments, tags = operator_arguments(overload), overload.tags
    names = [name for name, _ in arguments]
    # Batch norm's schema does not admit that it updates its statistics.
    is_norm = "running_mean" in names and "training" in names
    return SchemaTraits(
        writes=tuple(
            (position, name)
            for position, (name, written) in enumerate(arguments)
            if written or (is_norm and name.startswith("running_"))
        ),
        only_if=names.index("training") if is_norm else None,
        reshapes=torch.Tag.inplace_view in tags or ("out", True) in arguments,
        draws=torch.Tag.nondeterministic_seeded in tags,
        uninitialised=overload.overloadpacket.__name__ in _UNINITIALISED,
    )
