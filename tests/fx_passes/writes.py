"""What the tests of `reuse_storage` share: exact comparison, and seeing which operators write."""

import torch
from hypothesis import strategies as st
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode

import fx_passes


class Writes(TorchDispatchMode):
    """Notes each operator that writes into a tensor, and which of its operands that was."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op._schema.is_mutable:
            position = next((i for i, arg in enumerate(args) if arg is result), None)
            self.seen.append((op.overloadpacket.__name__.removesuffix("_"), position))
        return result


def bits(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        return value.dtype, value.shape, value.stride(), data.view(torch.uint8).tolist()
    return [bits(part) for part in value] if isinstance(value, (list, tuple)) else value


@torch.no_grad()
def writes_of(traced, *inputs):
    """The writes that the pass adds, having checked that nothing else changes."""
    reusing = fx_passes.reuse_storage(traced)
    before = bits([inputs, list(traced.state_dict().values())])
    with Writes() as original:
        expected = bits(traced(*inputs))
    assert bits(reusing(*inputs)) == expected
    with Writes() as rewritten:
        result = reusing(*inputs)  # where small tensors are overwritten too
    assert bits(result) == expected
    assert bits([inputs, list(traced.state_dict().values())]) == before
    for write in original.seen:
        rewritten.seen.remove(write)
    return rewritten.seen


def writes(function, *inputs):
    return writes_of(fx.symbolic_trace(function), *inputs)


@st.composite
def tensors(draw, shape):
    """Any dtype, order of axes, gaps, and broadcasting against `shape`."""
    sizes = [
        draw(st.sampled_from([size, size, size, 1]))
        for size in shape[draw(st.sampled_from([0, 0, 0, 1, 4])) :]
    ]
    order = draw(st.permutations(range(len(sizes))) | st.just(range(len(sizes))))
    step = draw(st.sampled_from([1, 1, 1, 2]))
    dtype = draw(st.sampled_from([torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.int64]))
    x = (torch.randn([sizes[axis] * step for axis in order]) * 3).to(dtype)
    x = x[(slice(None, None, step),) * x.ndim].permute([list(order).index(axis) for axis in range(x.ndim)])
    return x.expand(shape) if draw(st.integers(0, 9)) == 0 else x


SHAPES = st.lists(st.sampled_from([3, 1, 2, 5, 3, 2, 1, 0]), min_size=1, max_size=4)
