"""Writes annotations and their imports into a file's text, and leaves every other byte as it was."""

import ast
import io
import itertools
import re
import tokenize
from collections.abc import Collection, Iterator, Mapping, Set
from typing import NamedTuple

from fx_passes._annotate.annotations import Change, FunctionAnnotator
from fx_passes._annotate.instrumenting import Function, functions_in
from fx_passes._annotate.watching import Call
from fx_passes._fix.syntax import bindings
from tensorlike._internal import preamble_length

_WIDTH = 88


class AnnotatedFile(NamedTuple):
    source: bytes
    functions: list[str]  # those that got a Spec
    seen_with_one_shape: list[str]


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def annotate(
    source: bytes, calls: Mapping[tuple[int, str], Collection[Call]], batches: Set[int]
) -> AnnotatedFile:
    """`calls` goes by the line and the name of a function, and `batches` is from `batch_sizes`."""
    tree, text = ast.parse(source), _Text(source)
    watched = [(each, calls.get((each.lineno, each.name))) for each in functions_in(tree)]
    # Nothing could call a function inside another by itself.
    nested = {inner for outer, _ in watched for inner in ast.walk(outer) if inner is not outer}
    annotators = {
        function: FunctionAnnotator(function, seen, batches, _names_before(tree, function.lineno))
        for function, seen in watched
        if seen and function not in nested
    }
    chosen = sorted((f for f, each in annotators.items() if each.has_tensors), key=lambda each: each.lineno)
    if not chosen:
        return AnnotatedFile(source, [], [])
    # `tensorlike check` builds a class from the annotations of its constructor.
    classes = [node.body for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    members = {member for body in classes if not set(chosen).isdisjoint(body) for member in body}
    constructors = [f for f in annotators if f.name == "__init__" and f in members and f not in chosen]
    imports = _Imports(tree, min(function.lineno for function in chosen + constructors))
    edits = []
    for function in chosen + constructors:
        annotator = annotators[function]
        edits += text.signature_edits(function, annotator.changes(imports.spell))
        is_checked = any(ast.unparse(each).endswith("checked") for each in function.decorator_list)
        if annotator.is_stock_traced and not is_checked:  # the stock tracer takes no bare `Annotated`
            decorator = f"{text.indent(function)}@{imports.spell('tensorlike.checked')}"
            edits.append(text.new_lines(function.lineno - 1, [decorator]))
    edits[:0] = [text.new_lines(line, lines) for line, lines in imports.additions()]
    result = text.edited(edits)
    ast.parse(result)
    narrow = [function.name for function in chosen if annotators[function].saw_one_shape]
    return AnnotatedFile(result, [function.name for function in chosen], narrow)


def _names_before(tree: ast.Module, line: int) -> set[str]:
    """Those of the classes that the file has defined or imported by then."""
    earlier = [each for each in tree.body if (each.end_lineno or 0) < line]
    imported = [each.names for each in earlier if isinstance(each, ast.ImportFrom)]
    return {
        *(each.name for each in earlier if isinstance(each, ast.ClassDef)),
        *(alias.name for names in imported for alias in names if alias.asname is None),
    }


class _Imports:
    """The names that a file has for what annotations need, and the imports that it lacks."""

    def __init__(self, tree: ast.Module, first_use: int) -> None:
        self._tree = tree
        self._earlier: list[ast.stmt] = [each for each in tree.body if (each.end_lineno or 0) < first_use]
        meanings: dict[str, set[str]] = {}
        for name, meaning in itertools.chain.from_iterable(map(bindings, ast.walk(tree))):
            meanings.setdefault(name, set()).add(meaning)
        self._meanings: dict[str, set[str]] = meanings
        self._used: set[str] = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        bound = [binding for statement in self._earlier for binding in bindings(statement)]
        self._names: dict[str, str] = {meaning: name for name, meaning in bound if len(meanings[name]) == 1}
        self._added: dict[str, list[str]] = {}

    def spell(self, dotted: str) -> str:
        module, _, member = dotted.rpartition(".")
        if dotted not in self._names and module in self._names:
            return f"{self._names[module]}.{member}"
        if dotted not in self._names:
            name = member
            while self._meanings.get(name, {""} if name in self._used else {dotted}) != {dotted}:
                name += "_"
            self._names[dotted] = name
            self._added.setdefault(module, []).append(member if name == member else f"{member} as {name}")
        return self._names[dotted]

    def additions(self) -> Iterator[tuple[int, list[str]]]:
        """New lines, each group with the line that it follows. torch may have to wait for a setting."""
        preamble = self._tree.body[: preamble_length(self._tree)]
        imports = [
            each for each in self._earlier[len(preamble) :] if isinstance(each, (ast.Import, ast.ImportFrom))
        ]
        lines = {
            module: f"from {module} import {', '.join(sorted(names))}"
            for module, names in self._added.items()
        }
        standard = [lines.pop("typing")] if "typing" in lines else []
        others = [lines[module] for module in sorted(lines, key=lambda name: (name == "tensorlike", name))]
        if imports:
            yield max([imports[0].lineno - 1, *(each.end_lineno or 0 for each in preamble)]), standard
            yield imports[-1].end_lineno or 0, others
        elif standard or others:
            first = self._tree.body[len(preamble)]
            line = min(node.lineno for node in [first, *getattr(first, "decorator_list", [])]) - 1
            yield line, [*standard, *others, "", ""]


class _Text:
    """A file's characters, with its own encoding and line ends."""

    def __init__(self, source: bytes) -> None:
        self._encoding: str = tokenize.detect_encoding(io.BytesIO(source).readline)[0]
        self._text: str = source.decode(self._encoding)
        self._lines: list[str] = io.StringIO(self._text, newline="").readlines()
        self._starts: list[int] = [0, *itertools.accumulate(map(len, self._lines))]

    def edited(self, edits: list[_Edit]) -> bytes:
        return _applied(self._text, edits).encode(self._encoding)

    def indent(self, function: Function) -> str:
        return self._lines[function.lineno - 1][: function.col_offset]

    def new_lines(self, after: int, lines: list[str]) -> _Edit:
        newline = self._newline(max(after, 1))
        return _Edit(self._starts[after], self._starts[after], "".join(line + newline for line in lines))

    def _newline(self, line: int) -> str:
        found = re.search(r"\r\n?|\n", self._lines[line - 1] + self._lines[0])
        return found[0] if found else "\n"

    def _span(self, node: ast.expr | ast.arg) -> tuple[int, int]:
        """The syntax tree counts columns in bytes of UTF-8."""
        ends = ((node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset))
        start, end = (self._starts[n - 1] + len(self._lines[n - 1].encode()[:at].decode()) for n, at in ends)
        return start, end

    def signature_edits(self, function: Function, changes: list[Change]) -> list[_Edit]:
        opening, *commas, closing = self._punctuation(function)
        edits = []
        for node, text in changes:
            if isinstance(node, ast.expr):
                edits.append(_Edit(*self._span(node), text))
            elif isinstance(node, ast.arg):
                end = self._span(node)[1]
                equals = re.compile(r"[ \t]*=[ \t]*").match(self._text, end)
                edits.append(
                    _Edit(end, equals.end(), f": {text} = ") if equals else _Edit(end, end, f": {text}")
                )
            else:
                edits.append(_Edit(closing + 1, closing + 1, f" -> {text}"))
        line_end = next(start for start in self._starts if start > closing)
        lines = _applied(self._text[:line_end], edits)[self._starts[function.lineno - 1] :].splitlines()
        parameters = self._text[opening + 1 : closing]
        if not edits or max(map(len, lines)) <= _WIDTH or not parameters.strip() or "#" in parameters:
            return edits
        return edits + self._one_a_line(function, [opening, *commas], closing)

    def _one_a_line(self, function: Function, marks: list[int], closing: int) -> list[_Edit]:
        """Starts a line after each mark, which is the opening parenthesis or a comma."""
        indent = self.indent(function)
        outer = self._newline(function.lineno) + indent
        inner = outer + ("\t" if "\t" in indent + self._lines[function.body[0].lineno - 1][:1] else "    ")
        end = len(self._text[:closing].rstrip())
        edits = [
            _Edit(mark + 1, end - len(self._text[mark + 1 : end].lstrip()), inner)
            for mark in marks
            if mark + 1 < end
        ]
        return [*edits, _Edit(end, closing, outer if marks[-1] + 1 == end else "," + outer)]

    def _punctuation(self, function: Function) -> list[int]:
        """Where the parameter list opens, where its commas are, and where it closes."""
        defaults = [
            self._span(each) for each in [*function.args.defaults, *function.args.kw_defaults] if each
        ]
        lines = (line.rstrip("\r\n") + "\n" for line in self._lines[function.lineno - 1 :])
        found: list[int] = []
        depth = 0
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            if token.type != tokenize.OP:
                continue
            offset = self._starts[function.lineno + token.start[0] - 2] + token.start[1]
            depth += (token.string in "([{") - (token.string in ")]}")
            is_in_default = any(start <= offset < end for start, end in defaults)  # as in `lambda a, b: 0`
            if (token.string, depth) in (("(", 1), (")", 0)) or (found and (token.string, depth) == (",", 1)):
                found += [] if is_in_default else [offset]
            if (token.string, depth) == (")", 0):
                break
        return found


def _applied(text: str, edits: list[_Edit]) -> str:
    """Edits at one place keep their order."""
    parts, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit.start):
        parts += [text[done:start], new]
        done = end
    return "".join(parts) + text[done:]
