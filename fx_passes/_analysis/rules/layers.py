"""The rules for products, convolutions, norms and pools, and the rule for each of torch's layers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fx_passes._analysis.rules.fitting import Fitting, Rule, Shape, Sizes, given, listed, shape_of, whole
from fx_passes._analysis.sizes.expressions import SYMPY, Size, plain


def _matmul(fit: Fitting, a: Shape, b: Shape) -> Sizes:
    given(len(shape_of(a)) >= 2 and len(shape_of(b)) >= 2)
    fit.equal(a[-1], b[-2])
    return [*fit.broadcast(a[:-2], b[:-2]), a[-2], b[-1]]


def _bmm(fit: Fitting, a: Shape, b: Shape) -> Sizes:
    given(len(shape_of(a)) == len(shape_of(b)) == 3)
    return [fit.equal(a[0], b[0]), *_matmul(fit, Shape(a[1:]), Shape(b[1:]))]


def _addmm(fit: Fitting, bias: Shape, a: Shape, b: Shape) -> Sizes:
    given(len(shape_of(a)) == len(shape_of(b)) == 2)
    fit.expands_to(shape_of(bias), result := _matmul(fit, a, b))
    return result


def _linear(fit: Fitting, x: Shape, weight: Shape, bias: Shape | None = None) -> Sizes:
    given(shape_of(x) and len(shape_of(weight)) == 2 and bias in (None, weight[:1]))
    fit.equal(x[-1], weight[1])
    return [*x[:-1], weight[0]]


def _attention(
    fit: Fitting,
    query: Shape,
    key: Shape,
    value: Shape,
    attn_mask: Shape | None = None,
    *_: object,
    **options: object,
) -> Sizes:
    given(len(shape_of(query)) == len(shape_of(key)) == len(shape_of(value)) >= 3 and key[:-1] == value[:-1])
    heads = -2 - bool(options.get("enable_gqa"))
    given(query[:heads] == key[:heads] and (heads == -2 or whole(query[-3]) % max(whole(key[-3]), 1) == 0))
    fit.equal(query[-1], key[-1])
    scores = fit.broadcast([*query[:-1], key[-2]], () if attn_mask is None else shape_of(attn_mask))
    given(len(scores) == len(query) and (fit.is_proof or scores[:-1] == list(query[:-1])))
    return [*scores[:-1], value[-1]]


def _per_axis(value: object, count: int) -> list[int]:
    values = [whole(each) for each in listed([value])]
    given(len(values) in (1, count))
    return values * (count // len(values))


@functools.lru_cache(maxsize=4096)
def _positions(size: Size, slack: int, stride: int) -> Size:
    return plain(SYMPY["FloorDiv"](size + slack, stride) + 1) if stride > 1 else size + slack + 1


def _windows(fit: Fitting, sizes: Sizes, ceil_mode: object, *settings: object) -> list[Size]:
    """How many windows fit along each axis. `settings` are kernel size, stride, padding and dilation."""
    counts = []
    for axis, size in enumerate(sizes):
        kernel, stride, pad, gap = (_per_axis(setting, len(sizes))[axis] for setting in settings)
        given(min(kernel, stride, gap) > 0 and pad >= 0)
        slack = 2 * pad - gap * (kernel - 1) - 1
        if ceil_mode:  # but no window starts in the padding after the input
            slack = min(slack + stride - 1, pad - 1)
        if isinstance(size, int):
            given(size > 0 and size + slack >= 0)
        counts.append(_positions(size, slack, stride))
    return counts


def _convolution(
    count: int,
    fit: Fitting,
    x: Shape,
    weight: Shape,
    bias: Shape | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
) -> Sizes:
    given(len(shape_of(x)) == len(shape_of(weight)) == count + 2 and bias in (None, weight[:1]))
    given(whole(weight[1]) > 0 and whole(groups) > 0 and whole(weight[0]) % whole(groups) == 0)
    fit.equal(x[1], weight[1] * whole(groups))
    return [x[0], weight[0], *_windows(fit, x[2:], False, weight[2:], stride, padding, dilation)]


def _max_pool(
    count: int,
    fit: Fitting,
    x: Shape,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    dilation: object = 1,
    ceil_mode: object = False,
    return_indices: object = False,
) -> Sizes:
    given(len(shape_of(x)) == count + 2 and not return_indices and isinstance(ceil_mode, bool))
    given(2 * max(_per_axis(padding, count)) <= min(_per_axis(kernel_size, count)))
    stride = kernel_size if stride is None else stride
    return [*x[:2], *_windows(fit, x[2:], ceil_mode, kernel_size, stride, padding, dilation)]


def _avg_pool(
    count: int,
    fit: Fitting,
    x: Shape,
    kernel_size: object,
    stride: object = None,
    padding: object = 0,
    ceil_mode: object = False,
    count_include_pad: object = True,
) -> Sizes:
    return _max_pool(count, fit, x, kernel_size, stride, padding, 1, ceil_mode)


def _adaptive_pool(count: int, fit: Fitting, x: Shape, output_size: object) -> Sizes:
    given(len(shape_of(x)) == count + 2)
    return [*x[:2], *_per_axis(output_size, count)]


def _layer_norm(
    fit: Fitting,
    x: Shape,
    normalized_shape: object,
    weight: object = None,
    bias: object = None,
    eps: object = None,
) -> Sizes:
    sizes = listed([normalized_shape])
    given(0 < len(sizes) <= len(shape_of(x)) and all(each in (None, tuple(sizes)) for each in (weight, bias)))
    return [*x[: -len(sizes)], *map(fit.equal, x[-len(sizes) :], sizes)]


def _channel_norm(fit: Fitting, x: Shape, *args: object, **kwargs: object) -> Sizes:
    """Each other tensor has a value for each channel. A single element for each may be rejected."""
    given(len(shape_of(x)) >= 2 and any(size != 1 for size in x[:1] + x[2:]))
    for other in [*args, *kwargs.values()]:
        if isinstance(other, Shape):
            given(len(other) == 1)
            fit.equal(x[1], other[0])
    return x


def _group_norm(fit: Fitting, x: Shape, num_groups: object, *args: object, **kwargs: object) -> Sizes:
    given(len(shape_of(x)) >= 2 and whole(num_groups) > 0 and whole(x[1]) % whole(num_groups) == 0)
    return _channel_norm(fit, x, *args, **kwargs)


def _batch_norm_layer(ranks: tuple[int, ...], fit: Fitting, x: Shape, *statistics: object) -> Sizes:
    given(len(shape_of(x)) in ranks)
    return _channel_norm(fit, x, *statistics)


def _embedding(fit: Fitting, x: Shape, weight: Shape, *args: object, **kwargs: object) -> Sizes:
    given(len(shape_of(weight)) == 2)
    return [*shape_of(x), weight[1]]


def _of_ranks(name: str, rule: Rule) -> dict[str, Rule]:
    return {f"{name}{count}d": functools.partial(rule, count) for count in (1, 2, 3)}


# Their operands must have one dtype, at every size.
PRODUCTS: dict[str, Rule] = {"matmul": _matmul, "bmm": _bmm, "addmm": _addmm, "linear": _linear}
# Likewise, but that an empty tensor may pass.
KERNELS: dict[str, Rule] = {**_of_ranks("conv", _convolution), "scaled_dot_product_attention": _attention}
# These functions of `torch.nn.functional` keep the first operand's dtype.
NORMS_AND_POOLS: dict[str, Rule] = {
    **_of_ranks("max_pool", _max_pool),
    **_of_ranks("avg_pool", _avg_pool),
    **_of_ranks("adaptive_avg_pool", _adaptive_pool),
    **{
        f"batchnorm{n}d": functools.partial(_batch_norm_layer, r)
        for n, r in enumerate([(2, 3), (4,), (5,)], 1)
    },
    **dict.fromkeys(("layer_norm", "rms_norm"), _layer_norm),
    "batch_norm": _channel_norm,
    "group_norm": _group_norm,
}
LOOKUPS: dict[str, Rule] = {"embedding": _embedding}

_WINDOW = "kernel_size stride padding"
_CALLS: dict[str, str] = {
    **{f"Conv{n}d": f"conv{n}d weight bias stride padding dilation groups" for n in "123"},
    **{f"MaxPool{n}d": f"max_pool{n}d {_WINDOW} dilation ceil_mode return_indices" for n in "123"},
    **{f"AvgPool{n}d": f"avg_pool{n}d {_WINDOW} ceil_mode" for n in "123"},
    **{f"AdaptiveAvgPool{n}d": f"adaptive_avg_pool{n}d output_size" for n in "123"},
    **{f"BatchNorm{n}d": f"batchnorm{n}d running_mean running_var weight bias" for n in "123"},
    **dict.fromkeys(("Identity", "Dropout"), "identity"),
    "Linear": "linear weight bias",
    "LayerNorm": "layer_norm normalized_shape weight bias",
    "RMSNorm": "rms_norm normalized_shape weight",
    "GroupNorm": "group_norm num_groups weight bias",
    "Embedding": "embedding weight",
    "Softmax": "softmax dim",
    "LogSoftmax": "log_softmax dim",
    "Flatten": "flatten start_dim end_dim",
}
_LAYERS: dict[object, list[str]] = {getattr(nn, name): call.split() for name, call in _CALLS.items()}


def call_made_by(layer: nn.Module, tensor: Callable[[Tensor], object]) -> tuple[str, list[object]]:
    """The name of the rule for a layer, and the arguments after its input. `tensor` stands in for weights."""
    given(type(layer) in _LAYERS and getattr(layer, "padding_mode", "zeros") == "zeros")
    name, *attributes = _LAYERS[type(layer)]
    values: list[Any] = [getattr(layer, attribute) for attribute in attributes]
    return name, [tensor(value) if isinstance(value, Tensor) else value for value in values]
