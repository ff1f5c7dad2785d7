"""A generated program: the source of a model, how to trace it, and a run of calls."""

import dataclasses
import functools
import linecache
import re
import zlib
from typing import Any, Literal, NamedTuple

import torch

from tools.fuzz.programs.forms import ATTRIBUTES, OPTIONS, VARIABLES

_TEMPLATE = """\
import itertools
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tensorlike as tl

CONFIG = {{}}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
{reset}

    def forward(self, x, y{options}):
{forward}
"""
_HELPER = "\n    def helper(self, x, y, a, b, n):\n{}\n"
_DEFAULTS = {"mask": ", mask=None", "flag": ", flag=False", "k": ", k=2"}
RETURN = "return ..."  # stands for the statement that returns every variable


class Call(NamedTuple):
    arguments: str  # as source, in which `draw(*sizes)` is a random tensor
    seed: int
    with_gradients: bool = False
    change: str = ""  # a statement that runs before the call, with the model as `self`


@dataclasses.dataclass(frozen=True)
class Program:
    forward: tuple[str, ...]
    helper: tuple[str, ...]
    examples: tuple[Call, ...]  # those after the first go to `also`
    calls: tuple[Call, ...]
    paths: Literal["examples", "all", "flat"] = "examples"
    training: bool = True
    results: tuple[str, ...] = ("a", "b", "c", "s", "n", "m", "r", "rows", "pair")  # those that it has

    def uses(self, pattern: str) -> bool:
        return _uses(self.forward + self.helper, pattern)

    @functools.cached_property
    def source(self) -> str:
        reset = [line for name, line in ATTRIBUTES.items() if self.uses(name)]
        results = ", ".join(name for name in self.results if self._has(name))
        source = _TEMPLATE.format(
            reset=_indented([*reset, f"self.train({self.training})"]),
            options="".join(_DEFAULTS[name] for name in OPTIONS if self.uses(name)),
            forward=_body("a, b, c, n = y * 2, x.sum(0), y, 2", self.forward, results),
        )
        return source + _HELPER.format(_body("c = a - b", self.helper, "c")) * self.uses("helper")

    @functools.cached_property
    def file(self) -> str:
        return f"/generated/program_{zlib.crc32(self.source.encode()):08x}.py"

    def model(self) -> Any:
        """A new model, with globals of its own. The tracer finds its source in `linecache`."""
        linecache.cache[self.file] = (len(self.source), None, self.source.splitlines(True), self.file)
        namespace: dict[str, Any] = {"__name__": "generated"}
        exec(compile(self.source, self.file, "exec"), namespace)
        torch.default_generator.manual_seed(0)
        return namespace["Model"]()

    def _has(self, name: str) -> bool:
        return name not in VARIABLES or _uses(self.forward, name)


def _uses(lines: tuple[str, ...], pattern: str) -> bool:
    return (
        re.search(rf"\b({pattern})\b", re.sub(r'assert_shape\((\w+), ".*"', r"\1", "\n".join(lines)))
        is not None
    )


def _body(start: str, lines: tuple[str, ...], results: str) -> str:
    variables = [line for name, line in VARIABLES.items() if _uses(lines, name)]
    return _indented([start, *variables, *lines, RETURN]).replace(RETURN, f"return {results}")


def _indented(lines: list[str]) -> str:
    return "\n".join(" " * 8 + line for line in lines)
