"""Random guarded models. Each guard describes what one example gave, so it may or may not hold for others.

Unlike the fuzzer's, these are flat, have Specs that are made to fit, and are tried at every small size.
"""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import tensorlike as tl


@torch.fx.wrap
def secretly_unsqueezed(x):
    return x.unsqueeze_(0)


def _iadd(a, b):
    a += b
    return a


OPERATIONS = {
    "squeeze": lambda m, a, b: a.squeeze(),
    "squeeze first": lambda m, a, b: a.squeeze(0),
    "squeeze last": lambda m, a, b: torch.squeeze(a, -1),
    "unsqueeze": lambda m, a, b: a.unsqueeze(1),
    "squeeze_": lambda m, a, b: a.squeeze_(),
    "unsqueeze_": lambda m, a, b: a.unsqueeze_(0),
    "t_": lambda m, a, b: a.t_(),
    "opaque": lambda m, a, b: secretly_unsqueezed(a),
    "contiguous": lambda m, a, b: a.contiguous(),
    "identity": lambda m, a, b: m.identity(a),
    "add": lambda m, a, b: a + b,
    "iadd": lambda m, a, b: _iadd(a, b),
    "neg_": lambda m, a, b: a.neg_(),
    "scale": lambda m, a, b: a * m.scale,
    "halve": lambda m, a, b: a / 2,
    "where": lambda m, a, b: torch.where(a > 0, a, b),
    "relu": lambda m, a, b: F.relu(a),
    "double": lambda m, a, b: a.double(),
    "like": lambda m, a, b: a.to(b.dtype),
    "linear": lambda m, a, b: m.linear(a),
    "convolve": lambda m, a, b: m.convolve(a.unsqueeze(1)),
    "matmul": lambda m, a, b: a @ b.transpose(-1, -2),
    "sum": lambda m, a, b: a.sum(0),
    "keepdim": lambda m, a, b: a.sum(-1, keepdim=True),
    "max": lambda m, a, b: a.max(-1).indices,
    "cat": lambda m, a, b: torch.cat([a, b]),
    "cat last": lambda m, a, b: torch.cat([a, b], -1),
    "flatten": lambda m, a, b: a.flatten(),
    "rows": lambda m, a, b: a.reshape(a.shape[0], -1),
    "pairs": lambda m, a, b: a.reshape(-1, 2),
    "transpose": lambda m, a, b: a.transpose(0, -1),
    "head": lambda m, a, b: a[:2],
    "first three": lambda m, a, b: a[..., :3],
    "tail": lambda m, a, b: a[1:],
    "every other": lambda m, a, b: a[::2],
    "row": lambda m, a, b: a[0],
    "chunk": lambda m, a, b: a.chunk(2)[0],
    "mask": lambda m, a, b: a[a > 0],
    "expand": lambda m, a, b: a.expand_as(b),
    "zeros": lambda m, a, b: a.new_zeros((b.shape[0] // 2, a.numel())),
    "diagonal": lambda m, a, b: a.diagonal(),
}
GUARDS = {
    "shape": lambda dims, a, b, spec: tl.assert_matches(a, spec),
    "dims": lambda dims, a, b, spec: dims.check(a, spec),
    "same": lambda dims, a, b, spec: tl.assert_same_shape(a, b),
    "broadcast": lambda dims, a, b, spec: tl.assert_broadcastable(a, b),
    "rows": lambda dims, a, b, spec: tl.assert_shape(a, (b.shape[0], ...)),
    "dtype": lambda dims, a, b, spec: tl.assert_dtype(a, b.dtype),
    "tensor": lambda dims, a, b, spec: tl.assert_is_tensor_like(a),
    "not empty": lambda dims, a, b, spec: tl.check(a.numel() > 0),
    "several": lambda dims, a, b, spec: tl.check(a.shape[0] >= 2),
    "fewer": lambda dims, a, b, spec: tl.check(a.shape[-1] <= b.shape[0] + 1),
    "positive": lambda dims, a, b, spec: tl.assert_in_range(a, 0),
    "all": lambda dims, a, b, spec: tl.check((a >= 0).all()),
}
_INPUTS = [
    ("n m", "n m"),
    ("n 3", "n 1"),
    ("n m", "m"),
    ("n 3", "k 3"),
    ("n 1", "n"),
    ("n m", "#n #m"),
    ("n", "_ n"),
]
_AXES = [
    "n",
    "m",
    "k",
    "_",
    "#n",
    "#m",
    "n+1",
    "n-1",
    "2*n",
    "n*m",
    "(n+1)//2",
    "n+k",
    "min(n,2)",
    "m-2",
    "fresh",
]
_EXAMPLE = {"n": 4, "m": 3, "k": 5}


class Program(nn.Module):
    """A step is (operation or guard, two places among the values so far, the Spec that a guard may need)."""

    def __init__(self, inputs, steps):
        super().__init__()
        self.inputs, self.steps = inputs, steps
        self.linear, self.convolve, self.identity = nn.Linear(3, 2), nn.Conv1d(1, 2, 2), nn.Identity()
        self.register_buffer("scale", torch.ones(1))
        self.requires_grad_(False)

    def forward(self, x, y):
        return tuple(self.values(x, y))

    def values(self, x, y):
        dims, values = tl.Dims(), [x, y]
        dims.check(x, self.inputs[0])
        dims.check(y, self.inputs[1])
        for name, first, second, spec in self.steps:
            if spec is None:
                values.append(OPERATIONS[name](self, values[first], values[second]))
            else:
                GUARDS[name](dims, values[first], values[second], spec)
        return values

    def __repr__(self):
        return f"Program({self.inputs!r}, {self.steps!r})"

    def arguments(self, sizes=_EXAMPLE, dtype=torch.float32):
        shapes = [[_size(axis, sizes) for axis in spec.options["shape"].split()] for spec in self.inputs]
        return [torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype) for shape in shapes]

    def trials(self):
        """Makers of arguments: every mix of small sizes, other dtypes and ranks, and one tensor twice."""
        for n, m, k in itertools.product(range(6), range(5), (0, 1, 5)):
            if k == 5 or (m == 3 and "k" in str(self.inputs)):
                yield functools.partial(self.arguments, {"n": n, "m": m, "k": k})
        for dtype in (torch.float64, torch.int64, torch.bool):
            yield functools.partial(self.arguments, dtype=dtype)
        yield lambda: self.arguments()[:1] * 2
        yield lambda: [value[:1] if index else value for index, value in enumerate(self.arguments())]
        yield lambda: [value[None] for value in self.arguments()]


def _size(axis, sizes):
    return eval(axis.lstrip("#").replace("_", "k").replace("fresh", "-1"), dict(sizes))


def _described(tensor, random):
    """A Spec that `tensor` meets."""

    def axis(size):
        fitting = [text for text in _AXES if text in ("_", "fresh") or _size(text, _EXAMPLE) == size]
        return random.choice([str(size), *fitting, *fitting[:1] * 2])

    axes = [axis(size) for size in tensor.shape]
    if random.random() < 0.2:
        start = random.randint(0, len(axes))
        axes[start : start + random.randint(0, 2)] = [random.choice(["...", "*lead", "*#lead"])]
    shape = " ".join(axes) + random.choice([""] * 8 + [" | n", " | n _"])
    return tl.Spec(shape, dtype=random.choice([None, None, tensor.dtype, "real"]))


def generated(random, length=9):
    """A program that runs on the example. Its steps favour the latest values, and often repeat a guard."""
    dtype = random.choice([None, "f32", "floating"])
    program = Program(tuple(tl.Spec(shape, dtype=dtype) for shape in random.choice(_INPUTS)), [])
    values = program.arguments()
    for _ in range(length * 3):
        places = [*range(len(values)), *[len(values) - 1] * len(values)]
        first, second = random.choice(places), random.choice(places)
        guards = [step for step in program.steps if step[3] is not None]
        if guards and random.random() < 0.12:
            step = random.choice(guards)
        elif random.random() < 0.5:
            step = (random.choice(list(OPERATIONS)), first, second, None)
        else:
            name = random.choice([*GUARDS, *["shape", "dims"] * 5])
            step = (name, first, second, _described(values[first], random))
        program.steps.append(step)
        try:
            values = program.values(*program.arguments())
        except (AssertionError, RuntimeError, IndexError, ValueError):
            program.steps.pop()
        if len(program.steps) == length:
            break
    return program


def outcome(module, arguments):
    """What a call returns, as plain data, or None if it raises."""
    try:
        results = module(*arguments)
    except (AssertionError, RuntimeError, IndexError, ValueError, TypeError):
        return None
    return [(result.dtype, result.shape, str(result.tolist())) for result in results]
