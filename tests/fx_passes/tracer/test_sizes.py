import functools
import math
import operator
import sys
from math import sqrt

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fx_passes import trace
from tensorlike import GuardError
from tests.fx_passes.tracer.support import agrees, each, sequences

TABLE = torch.arange(40.0)


def unpacked(x):
    batch, length, width = x.shape
    return x.reshape(batch * length, width // 2, 2)


def starred(x):
    *lead, width = x.size()
    return x.view(*lead, 2, width // 2)


def edited_as_a_list(x):
    sizes = list(x.shape)
    sizes[-1] = 1
    return x.new_ones(sizes)


def counted_in_place(x):
    count = x.size(1)
    count += 1
    count *= 2
    return torch.arange(count)


def in_a_comprehension(x):
    return [part / len(part) for part in (x, x[0])]


def padded_to_a_multiple(x):
    return F.pad(x, (0, 0, 0, -x.shape[1] % 4))


@functools.cache
def rounded_up(size, multiple):
    return -(-size // multiple) * multiple


def by_another_name(x, measure=len):
    return x / measure(x)


@each(
    unpacked,
    starred,
    edited_as_a_list,
    counted_in_place,
    in_a_comprehension,
    padded_to_a_multiple,
    lambda x: x.sum(0) / len(x),
    lambda x: x.view(*x.shape[:2], 3, 2).permute(2, 0, 1, 3).unbind(0),
    lambda x: torch.ones(rounded_up(x.shape[1], 4)),
    lambda x: x[len(x) - 1] * len(x[0]),
    lambda x: x.reshape(*x.shape[:2], 3, 2),
    lambda x: x.reshape(x.shape[:-1] + (3, 2)),
    lambda x: x.reshape((-1,) + x.shape[2:]),
    lambda x: x.reshape(x.shape[:2] + torch.Size([3, 2])),
    lambda x: x.reshape(torch.Size([x.shape[0], -1])),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x * int(x.shape[1] * 0.7) + float(x.shape[0]),
    lambda x: x[:, : int(x.shape[1] / 2)],
    lambda x: x[:, : round(x.shape[1] / 2)],
    lambda x: x[:, : math.ceil(x.shape[1] / 2)] / math.floor(x.shape[0] * 1.5),
    lambda x: x / math.sqrt(x.shape[1]) + math.log(x.shape[0], 2) + sqrt(len(x)),
    lambda x: x * math.erf(x.shape[1] / 9) * math.hypot(x.shape[0], 2),
    lambda x: x * x.shape[1] ** -0.5 + 2 ** x.shape[0] + (-1) ** x.shape[1],
    lambda x: x / math.prod(x.shape[:2]) / x.shape[1:].numel() / x.numel(),
    lambda x: x / functools.reduce(operator.mul, x.shape) / sum(x.shape),
    lambda x: x / np.sqrt(x.shape[1]) / np.prod(x.shape[:2]),
    lambda x: x[:, : int(np.ceil(x.shape[1] / 2))] * np.float32(2) * (np.int64(2) * x.shape[0]),
    lambda x: x[:, : min(4, x.shape[1])] / max(x.shape[0], 3) / max(x.shape),
    lambda x: x * abs(4 - x.shape[1]) + divmod(x.shape[0], 3)[1],
    lambda x: x * (x.shape[0] > 3),
    lambda x: torch.zeros(x.shape[0], 2) + torch.ones(len(x), 1) + torch.full((len(x), 2), x.shape[1]),
    lambda x: torch.eye(x.shape[1]) + torch.linspace(0, 1, x.shape[1]) + torch.arange(1, x.shape[1] + 1),
    lambda x: torch.randn(*x.shape) + torch.rand(x.size()) + torch.randint(x.shape[1], x.shape),
    lambda x: x[torch.randperm(len(x))],
    lambda x: torch.tensor(x.shape) * torch.tensor([x.shape[0], 1, 2]) * torch.as_tensor(x.shape[1]),
    lambda x: torch.ones(size=(x.shape[1], x.shape[1])).triu(x.shape[0] - 3),
    lambda x: x.new_zeros(x.shape[0], 3) + x.new_full((len(x), 1), 2.0),
    lambda x: x + TABLE[: x.shape[1], None] + TABLE[-x.shape[1] :, None] + TABLE[x.shape[0]],
    lambda x: TABLE.expand(x.shape[0], -1).repeat(x.shape[1], 1).narrow(1, 0, x.shape[1]),
    lambda x: x.roll(x.shape[1] // 2, 1).topk(x.shape[1] - 1, dim=1).values,
    lambda x: x.split([1, x.shape[1] - 1], dim=1)[1],
    lambda x: F.interpolate(x, size=x.shape[1] * 2),
    lambda x: F.avg_pool1d(x.mT, x.shape[1]),
    lambda x: F.layer_norm(x, x.shape[1:]),
    lambda x: F.one_hot(x.argmax(1), x.shape[1]),
    lambda x: x.expand(torch.broadcast_shapes(x.shape, (2, 1, 1, 1))),
    lambda x: x.transpose(x.ndim - 1, x.dim() - 2).permute(*reversed(range(x.dim()))),
    lambda x: x[x > 0].sum() / len(x[x > 0]),
    lambda x: x / x.abs().max().item() + float(x.mean()) + int((x > 0).sum()),
    lambda x: (x.shape, x.shape[0] * 2, x.shape[0] / 2, tuple(x.shape), x.shape[1] > 4),
    lambda x: x * 2 if isinstance(x.shape[0], int) and isinstance(x.shape, torch.Size) else x,
    lambda x: x * 2 if type(x.shape[0]) is int and type(x) is torch.Tensor else x,
    lambda x: einops.rearrange(x, "b t (h d) -> (b h) t d", h=2),
    lambda x: einops.reduce(x, "b t d -> b d", "max") + einops.repeat(x[0, 0], "d -> b d", b=x.shape[0]),
    lambda x: einops.einsum(x, x, "b t d, b s d -> b t s"),
    lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b * d"), "b * d"),
    lambda x: torch.cat([part.softmax(-1) for part in x.chunk(2, -1)], 1),
)
def test_batch_and_length_stay_dynamic(function):
    agrees(function, *sequences())


@each(
    lambda x: functools.reduce(torch.add, x.transpose(0, 1)),
    lambda x: torch.stack([x[:, 0]] * x.shape[1]),
    lambda x: x * [1, 2, 3, 4, 5, 6][x.shape[1]],
    lambda x: x * {5: 2.0}.get(x.shape[1], 1.0),
    lambda x: x * len(str(x.shape[1] * 2)),
    lambda x: x + torch.from_numpy(np.arange(x.shape[1]))[:, None],
    lambda x: x + torch.Tensor(range(x.shape[1])).sum(),
    lambda x: x * (lambda _, values: len(values))(any, x[0, :, 0].tolist()),
    lambda x: by_another_name(x.transpose(0, 1)),
)
def test_a_size_that_python_needs_is_pinned_with_a_warning(function):
    with pytest.warns(UserWarning, match=r"tracing pins .* to \d+.*test_sizes.py:\d+") as caught:
        traced = trace(function, (torch.randn(4, 5, 6),))
    assert caught[0].filename == __file__
    x = torch.randn(7, 5, 6)
    torch.testing.assert_close(traced(x), function(x))
    with pytest.raises(GuardError, match=r"test_sizes\.py"):
        traced(torch.randn(4, 3, 6))


def test_the_rank_stays_open_where_nothing_depends_on_it():
    def function(x):
        return x.reshape(x.shape[:-1] + (3, 2)) / x.size(-1) / len(x)

    agrees(function, (torch.randn(4, 6),), (torch.randn(2, 3, 5, 6),), (torch.randn(6),))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the older bytecode has no room for the call")
def test_the_product_of_a_size_that_the_model_has_built():
    agrees(lambda x: x.reshape(torch.Size([x.shape[0], x.shape[1]]).numel(), -1) / x.numel(), *sequences())


def test_sizes_of_one_and_zero_are_not_special():
    agrees(unpacked, (torch.randn(1, 1, 6),), (torch.randn(3, 2, 6),), (torch.randn(0, 2, 6),))


def test_a_size_is_read_again_after_a_change_in_place():
    def function(x):
        y = x.clone()
        before = y.shape[0]
        y.transpose_(0, 1).unsqueeze_(0)
        return before, y.shape[0], y.shape[1], y.dim()

    agrees(function, *sequences())
