"""Reads `# tensorlike: ...` comments, and the statements that they stand on."""

import ast
import functools
import io
import linecache
import re
import tokenize
from typing import NamedTuple

from fx_passes._check.findings import Finding
from fx_passes._check.settings import SettingsError, read_codes, suggestion
from tensorlike._internal import Site

_VERBS = ("ignore", "skip", "factory", "example", "keep")  # the last is read by `fix`
_FORM: re.Pattern[str] = re.compile(
    r"#\s*tensorlike\s*:\s*([\w-]*)(?:\s*\[([^\]]*)(\]?)|(\([\w, -]+\)))?", re.I
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Comment(NamedTuple):
    """One comment. It covers its statement; at the head of a function or class, all of that."""

    verb: str
    argument: str | None
    line: int
    covers: range


@functools.cache
def comments_in(file: str) -> list[Comment]:
    text = "".join(linecache.getlines(file))
    tree = Site(file).syntax_tree() if _FORM.search(text) else None
    if tree is None or not tree.body:
        return []
    heads = [
        (first_line(node), _end_of_head(node), node) for node in ast.walk(tree) if isinstance(node, ast.stmt)
    ]
    return [
        Comment(
            found[1], "[" + found[2] if found[3] == "" else found[4] or found[2], line, _covered(line, heads)
        )
        for token in tokenize.generate_tokens(io.StringIO(text).readline)
        if token.type == tokenize.COMMENT
        for found in _FORM.finditer(token.string)
        for line in [token.start[0]]
    ]


def first_line(node: ast.stmt) -> int:
    """The line of a statement, or of its first decorator, which is where its code object starts."""
    return min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])


def _covered(line: int, heads: list[tuple[int, int, ast.stmt]]) -> range:
    """A comment on a line of its own is about the next statement."""
    start, end, node = min(
        (head for head in heads if head[1] >= line), key=lambda head: head[0], default=heads[0]
    )
    if end < line:
        return range(0)
    return range(start, ((node.end_lineno or end) if isinstance(node, _DEFINITIONS) else end) + 1)


def _end_of_head(node: ast.stmt) -> int:
    """The last line of a statement, without the statements inside it."""
    if not isinstance(body := getattr(node, "body", None), list):
        return node.end_lineno or node.lineno
    start = first_line(body[0])
    parts = [part for part in ast.walk(node) if getattr(part, "lineno", start) < start and part is not node]
    last = max([node.lineno, *(getattr(part, "end_lineno", None) or 0 for part in parts)])
    return min(last + 1, start - 1) if last > node.lineno else last  # a closing bracket may have its own line


def _codes(comment: Comment) -> list[str]:
    return [code.strip() for code in (comment.argument or "").split(",")]


def is_ignored(finding: Finding) -> bool:
    return any(
        comment.verb == "ignore" and (comment.argument is None or finding.kind in _codes(comment))
        for comment in comments_in(finding.site.file)
        if finding.site.line in comment.covers
    )


def is_left_out(site: Site) -> bool:
    """Whether a `skip` comment stands on the function or on its class."""
    return any(comment.verb == "skip" and site.line in comment.covers for comment in comments_in(site.file))


def function_named_at(site: Site, verb: str) -> str | None:
    """What `factory[...]` or `example[...]` names, on the definition that starts at `site`."""
    found = (each for each in comments_in(site.file) if each.verb == verb and each.covers.start == site.line)
    return next((comment.argument for comment in found), None)


def malformed_comments(file: str) -> list[Finding]:
    problems = ((comment, _problem(comment, file)) for comment in comments_in(file))
    remedy = "Write ignore[code] on a statement, skip or example[f] on a function, or factory[f] on a class."
    return [
        Finding("warning", "comment", Site(file, each.line), text, remedy) for each, text in problems if text
    ]


def _problem(comment: Comment, file: str) -> str | None:
    verb, argument = comment.verb, comment.argument
    if verb not in _VERBS:
        return f"unknown comment {verb!r}{suggestion(verb, _VERBS)}"
    if verb == "ignore" and argument is not None:
        try:
            return None if read_codes(argument) else "ignore[] names no code"
        except SettingsError as error:
            return str(error)
    if verb in ("ignore", "keep"):
        return None
    if verb != "skip" and not re.fullmatch(r"\s*([\w.]+:)?[\w.]+\s*", argument or ""):
        return f"{verb} needs the name of a function, as in {verb}[make] or {verb}[tests.helpers:make]"
    kinds = {"factory": _DEFINITIONS[2:], "example": _DEFINITIONS[:2]}.get(verb, _DEFINITIONS)
    starts = [
        first_line(node)
        for node in ast.walk(Site(file).syntax_tree())
        if isinstance(node, ast.stmt) and type(node) in kinds
    ]
    return None if comment.covers.start in starts else f"{verb} has no effect on this statement"
