"""Places in source code: the record of one, who wrote its file, and the walk up the stack that finds it."""

import ast
import functools
import linecache
import os
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch.fx import Node

from tensorlike._base.torch_private import compile_time

Author: TypeAlias = Literal[
    "tensorlike", "fx_passes", "generated", "checked", "graph", "torch", "library", "user"
]

_PACKAGE: str = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH: str = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY: str = os.path.dirname(linecache.__file__)
_PREFIXES: dict[str, Author] = {
    _PACKAGE: "tensorlike",
    os.path.join(os.path.dirname(_PACKAGE[:-1]), "fx_passes", ""): "fx_passes",
    "<tensorlike": "generated",  # our fast paths
    "<checked ": "checked",  # the wrapper of a checked function
    "<eval_with_key": "graph",  # the code that FX writes
    _TORCH: "torch",
    "<frozen": "library",
    "<@beartype": "library",
}
# People want to hear which of their lines called these, not what happened inside.
_EINSUMS = ("einops", "einx", "opt_einsum", "fancy_einsum")
_TOOLKITS: tuple[str, ...] = ("torch", "numpy", "jaxtyping", "beartype", "typeguard", "tensordict", *_EINSUMS)


class Site(NamedTuple):
    """A line of source code."""

    file: str = ""
    line: int = 0
    function: str = ""

    @staticmethod
    def of_code(code: CodeType, line: int | None = None) -> "Site":
        name = code.co_qualname if sys.version_info >= (3, 11) else code.co_name
        return Site(code.co_filename, line or code.co_firstlineno, name)

    @staticmethod
    def of_frame(frame: FrameType, line: int | None = None) -> "Site":
        # On Python 3.10 the code that FX makes of a root with `*args` can lack a line.
        return Site.of_code(frame.f_code, line or frame.f_lineno)

    @staticmethod
    def of_node(node: Node) -> "Site | None":
        """The innermost frame of the node's stack trace."""
        frames = re.findall(r'File "(.+)", line (\d+), in (.+)', node.stack_trace or "")
        return Site(frames[-1][0], int(frames[-1][1]), frames[-1][2]) if frames else None

    @property
    def stack_trace(self) -> str:
        """The text that FX keeps on a node."""
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {self.source}\n'

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def location(self) -> str:
        return location(*self)

    def syntax_tree(self) -> ast.Module:
        """The whole file. It is the same object while the text is the same, so a cache can take it as key."""
        return _parsed(tuple(linecache.getlines(self.file)))  # whose hashes Python keeps

    def calls(self) -> list[ast.Call]:
        """The calls in the source that reach over this line."""
        return _calls_by_line(self.syntax_tree()).get(self.line, [])

    def __str__(self) -> str:
        return self.location + (f"\n    {self.source}" if self.source else "")


@compile_time()
def location(file: str, line: int, function: str) -> str:
    """`Site.location` in a form that dynamo can call."""
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line} in {function}"


@functools.lru_cache(maxsize=4096)
def author_of(file: str) -> Author:
    """Whose code a file holds. A library of models counts as the user's, unlike a toolkit such as NumPy."""
    for prefix, author in _PREFIXES.items():
        if file.startswith(prefix):
            return author
    _, installed, path = file.rpartition("-packages" + os.sep)
    is_library = path.partition(os.sep)[0] in _TOOLKITS if installed else file.startswith(_STANDARD_LIBRARY)
    return "library" if is_library else "user"


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_torchs(file: str) -> bool:
    return file.startswith(_TORCH)


def frame_outside(frame: FrameType, is_skipped: Callable[[str], bool]) -> FrameType:
    """The first frame, from this one outwards, whose file is not skipped; or else the outermost."""
    while is_skipped(frame.f_code.co_filename) and (outer := frame.f_back) is not None:
        frame = outer
    return frame


@functools.lru_cache(maxsize=32)
def _parsed(lines: tuple[str, ...]) -> ast.Module:
    try:
        return ast.parse("".join(lines))
    except SyntaxError:  # the file was edited after it was imported
        return ast.Module([], [])


@functools.lru_cache(maxsize=8)
def _calls_by_line(tree: ast.Module) -> dict[int, list[ast.Call]]:
    calls: dict[int, list[ast.Call]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                calls.setdefault(line, []).append(node)
    return calls
