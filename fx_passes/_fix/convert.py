"""Converts the checks of one source file, from bytes to bytes."""

import ast
import importlib.util
import warnings
from pathlib import Path
from typing import NamedTuple

import libcst as cst

from fx_passes._fix.editing import Edit, Editor, with_import
from fx_passes._fix.find_checks import has_star_import, plans_in, torch_import
from fx_passes._fix.flow import Check
from fx_passes._fix.formatting import Style
from fx_passes._fix.program.project import Project
from fx_passes._fix.syntax import bindings

_USUAL_WIDTH, _GREATEST_WIDTH = 88, 120
_ANY_NAME = (b"globals()", b"exec(")


class Conversion(NamedTuple):
    source: bytes
    converted: int
    left_alone: list[tuple[int, str]]  # the line of a tensor check, and why it stays


def convert(source: bytes, project: Project | None = None, file: Path = Path("source.py")) -> Conversion:
    """Raises SyntaxError or ValueError if the source cannot be read, or not be written back faithfully.

    Without a `project`, the source is all that there is.
    """
    file = file.resolve()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the file's own escapes
        return _convert(source, project or Project({file: source}), file)


def _convert(source: bytes, project: Project, file: Path) -> Conversion:
    tree = ast.parse(source)
    lines = importlib.util.decode_source(source).split("\n")
    plans = dict(plans_in(tree, lines, project, file))
    left_alone = sorted((check.lineno, plan.obstacle) for check, plan in plans.items() if plan.obstacle)
    plans = {check: plan for check, plan in plans.items() if plan.steps or plan.type_tests}
    if not plans:
        return Conversion(source, 0, left_alone)
    try:
        module = cst.parse_module(source)
    except cst.ParserSyntaxError as error:
        raise SyntaxError(f"LibCST: {error.message}", ("", error.raw_line, 0, None)) from None
    if module.bytes != source:
        raise ValueError("LibCST cannot keep its line ends or white space as they are")
    # A star may replace any name of this file, or let one of its names replace another file's.
    is_shared = has_star_import(tree) or file in project.starred or any(word in source for word in _ANY_NAME)
    library, new_import = _library(tree, min(check.lineno for check in plans), is_shared)
    checks = [node for node in ast.walk(tree) if isinstance(node, (ast.Assert, ast.If))]
    checks.sort(key=lambda check: (check.lineno, check.col_offset))
    edits = {each: Edit(plans[each], _style(each, lines, library, module.default_indent)) for each in plans}
    module = module.visit(Editor(map(edits.get, checks)))
    if new_import and (imported := torch_import(tree)):
        module = with_import(module, new_import, tree.body.index(imported))
    # Only a string that was written with an escape can hold a character that the encoding lacks.
    result = module.code.encode(module.encoding, "backslashreplace")
    compile(result, file, "exec", dont_inherit=True)
    return Conversion(result, len(plans), left_alone)


def _library(tree: ast.Module, first_use: int, is_shared: bool) -> tuple[str, str | None]:
    """A name for tensorlike that nothing shadows, and the import that is missing for it."""
    meanings: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        for name, meaning in bindings(node):
            meanings.setdefault(name, set()).add(meaning)
    for statement in tree.body:
        for name, _ in bindings(statement):
            is_safe = name == "tensorlike" or not is_shared
            if meanings[name] == {"tensorlike"} and statement.lineno < first_use and is_safe:
                return name, None
    taken = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} | meanings.keys()
    name = "tensorlike" if is_shared or "tl" in taken else "tl"
    while name in taken:
        name += "_"
    return name, "import tensorlike" if name == "tensorlike" else f"import tensorlike as {name}"


def _style(check: Check, lines: list[str], library: str, indent: str) -> Style:
    own = lines[check.lineno - 1 : check.end_lineno]
    width = max(_USUAL_WIDTH, min(max(map(len, own)), _GREATEST_WIDTH))
    quotes = [character for line in own for character in line.partition("  #")[0] if character in "'\""]
    return Style(library, quotes[0] if quotes else '"', indent, width - check.col_offset)
