"""Fuzzes shape text and the text of a Spec.

A text is refused with a short SpecError, or else reads back from its canonical form, and every way to check a
tensor gives one verdict. For a well-formed shape, a naive reference says which verdict that must be.
"""

import functools
import pickle
import random
import re
from collections.abc import Callable
from typing import Annotated

import torch
from texts import Case, damaged, main, outcome

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tensorlike._base.recording import detouring

NAMES = ["a", "b", "n0", "größe", "min", "if"]
PIECES = [
    *"()[]{}|#*_.,=+-/%'\"\\:;<>!@~`$ \t\n\r\0019a",
    "...",
    "**",
    "//",
    "min(",
    "max(",
    "rows=",
    "0x",
    "1e9",
]
PIECES += [
    "1j",
    "1if",
    "None",
    "True",
    "\u00a0",
    "\ufeff",
    "\u0663",
    "\u00b2",
    "\uff41",
    "\u0301",
    "\ud800",
    "{0}",
]
DTYPES = ["", "", "f32", "i64", "floating", "f32|i64", "torch.float32"]
OPTIONS = [
    "optional",
    "finite",
    "low=0",
    "high=1.5",
    "above=-Infinity",
    "below=[1,2]",
    "one_of=[0,1]",
    "one_hot",
]
OPTIONS += [
    "probabilities",
    "dim=0",
    "atol=1e-3",
    "device=cpu",
    "library=torch",
    "index=a",
    "index=3",
    "mask",
]
OPTIONS += ["detached", "requires_grad", "log_probabilities", "none_of=[2]", "low=[[0],[1]]"]


def expression(draw: random.Random, depth: int = 2) -> str:
    if depth == 0 or (depth == 1 and draw.random() < 0.6):
        return draw.choice([*NAMES[:3], "0", "1", "2", "3"])
    form = draw.choice(
        ["({}+{})", "({}-{})", "{}*{}", "{}//{}", "{}%{}", "{}/{}", "{}**{}", "min({},{})", "max({},{})"]
    )
    return form.format(expression(draw, depth - 1), expression(draw, depth - 1))


def alternative(draw: random.Random) -> list[str]:
    kinds = [*NAMES, "a", "b", "_", "0", "1", "2", "3", "#a", "#2"]
    axes = [
        draw.choice(kinds) if draw.random() < 0.85 else expression(draw) for _ in range(draw.randint(0, 3))
    ]
    if draw.random() < 0.3:
        axes.insert(draw.randint(0, len(axes)), draw.choice(["...", "*rest", "*#rest"]))
    return axes


def reference_fits(axes: list[str], sizes: list[int]) -> bool | None:
    """Whether the sizes fit one alternative; None if that takes a name which nothing binds."""
    for index, axis in enumerate(axes):
        if axis[0] in ".*" and len(sizes) >= len(axes) - 1:
            axes = [*axes[:index], *"_" * (len(sizes) - len(axes) + 1), *axes[index + 1 :]]
            break
    if len(axes) != len(sizes):
        return False
    pairs = [
        (axis.lstrip("#"), size)
        for axis, size in zip(axes, sizes, strict=True)
        if axis[0] != "#" or size != 1
    ]
    bound = {axis: size for axis, size in reversed(pairs) if axis in NAMES}
    if any(name not in bound for axis, _ in pairs for name in re.findall(r"\b(?:a|b|n0)\b", axis)):
        return None
    try:
        known = {name: size for name, size in bound.items() if name != "min"}
        return all(
            axis == "_" or size == (bound[axis] if axis in bound else eval(axis, known))
            for axis, size in pairs
        )
    except (ArithmeticError, TypeError):
        return False


def verdict(spec: Spec, x: torch.Tensor) -> object:
    """The matcher's verdict, which each fast path must give too, and again once it has seen the sizes."""

    def function(x: torch.Tensor) -> torch.Tensor:
        return x

    function.__annotations__ = {"x": Annotated[torch.Tensor, spec]}
    checked = functools.cache(lambda: tl.checked(function))
    ways = [lambda: tl.assert_matches(x, spec), lambda: tl.Dims().check(x, spec), lambda: checked()(x)]
    if spec.options.keys() == {"shape"}:
        shape = spec.options["shape"]
        ways += [lambda: tl.assert_shape(x, shape), lambda: tl.Dims().check(x, shape)]
    with detouring():
        expected = outcome(ways[0])
    if "{" not in str(spec):  # which @checked would look for among the arguments
        assert all(outcome(way) is expected for way in ways * 2), f"the ways differ on {list(x.shape)}"
    return expected


def examine(read: Callable[[str], Spec], samples: list[list[int]], text: str) -> None:
    spec = outcome(read, text)
    if spec is not SpecError:
        assert Spec.parse(str(spec)) == spec == pickle.loads(pickle.dumps(spec)), "it does not read back"
        assert Spec(**spec.options) == spec, "its options say something else"
        for sizes in samples:
            verdict(spec, torch.ones(sizes))


def examine_well_formed(shapes: list[list[str]], samples: list[list[int]], text: str) -> None:
    if text != " | ".join(map(" ".join, shapes)):
        return  # it has been shrunk, and the reference cannot read text
    for sizes in samples:
        x = torch.ones(sizes)
        first = next((fits for axes in shapes if (fits := reference_fits(axes, sizes)) is not False), False)
        expected = {True: x, False: GuardError, None: SpecError}[first]
        assert verdict(Spec(text), x) is expected, f"the reference differs on {sizes}"


def case(draw: random.Random) -> Case:
    shapes = [alternative(draw) for _ in range(draw.choice([1, 1, 2, 3]))]
    text = " | ".join(map(" ".join, shapes))
    samples = [[draw.randint(0, 3) for _ in range(len(draw.choice(shapes)))] for _ in range(4)]
    kind = draw.random()
    if kind < 0.3:
        return Case(text, functools.partial(examine_well_formed, shapes, samples))
    if kind < 0.65:
        return Case(damaged(text, PIECES, draw), functools.partial(examine, Spec, samples))
    text = " ".join([f"{draw.choice(DTYPES)}[{text}]", *draw.sample(OPTIONS, draw.randint(0, 3))])
    text = damaged(text, PIECES, draw) if kind < 0.9 else text
    return Case(text, functools.partial(examine, Spec.parse, samples))


if __name__ == "__main__":
    main(case, __doc__)
