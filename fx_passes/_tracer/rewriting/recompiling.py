"""Compiles a function anew from its source, with the calls that report its constructs."""

import ast
import copy
import dis
from collections.abc import Iterator
from types import CodeType

from fx_passes._sandbox.code import bytecode
from fx_passes._tracer.rewriting.constructs import (
    OPENER,
    Construct,
    Instrumenter,
    definitions_at,
    lambdas_at,
    spans,
)
from fx_passes._tracer.rewriting.syntax import definition, placed
from tensorlike._internal import Site

_NAMING: frozenset[int] = frozenset(
    {*dis.hasname, *dis.hasconst, *dis.haslocal, *dis.hasfree, *dis.hascompare}
)
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "IS_OP")


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def instrumented(
    code: CodeType, namespace: dict[str, object], opener: object, constructs: list[Construct]
) -> CodeType | None:
    """The code with its constructs, which are added to the list. It begins with `opener.open(thunk)`.

    None if the source is missing, or is not what the code was made from.
    """
    site = Site.of_code(code)
    tree = getattr(namespace.get("__loader__"), "syntax_tree", site.syntax_tree)()  # our import hook edits it
    kept = [top for top in tree.body if spans(top, site.line) or type(top) is ast.ImportFrom]
    found = {
        ast.dump(function): (module, function)
        for module, function in _sources(ast.Module(kept, []), code)
        if _is_source(module, function, code)
    }
    if len(found) != 1:  # a line may have several lambdas
        return None
    ((module, function),) = found.values()
    Instrumenter(site.file, function, constructs)
    result = _compiled(module, code)
    return None if result is None else _with_constant(result, opener)


def _sources(module: ast.Module, code: CodeType) -> Iterator[tuple[ast.Module, ast.FunctionDef]]:
    """Copies of the definitions that the code may come from, each in a module that gives it its closure."""
    if code.co_name == "<lambda>":
        for function in lambdas_at(module, code.co_firstlineno):
            outer = placed(definition("<outer>", list(code.co_freevars), [function]), function)
            yield ast.Module([outer], []), function
    else:
        module = copy.deepcopy(module)
        named = [each for each in definitions_at(module, code.co_firstlineno) if each.name == code.co_name]
        yield from ((module, function) for function in named[-1:])


def _is_source(module: ast.Module, function: ast.FunctionDef, code: CodeType) -> bool:
    asserts = [each for each in ast.walk(function) if isinstance(each, ast.Assert)]  # which pytest rewrites
    unchanged = _compiled(module, code)
    return unchanged is not None and _essence(unchanged, asserts) == _essence(code, asserts)


def _compiled(module: ast.Module, like: CodeType) -> CodeType | None:
    try:
        whole = compile(module, like.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    identity = (like.co_name, like.co_firstlineno, like.co_freevars)
    return next((c for c in nested(whole) if (c.co_name, c.co_firstlineno, c.co_freevars) == identity), None)


def _essence(code: CodeType, skipped: list[ast.Assert]) -> set[tuple[int, str]]:
    """The names, constants and operators on each line."""
    return {
        (line, repr(word))
        for inner in nested(code)
        for each, line in bytecode.with_lines(inner)
        if line is not None and not any(spans(node, line) for node in skipped)
        for word in _words_of(each)
        if word is not None and not isinstance(word, CodeType)
        if type(word) is not str or "<locals>" not in word  # Python 3.10 has the names of functions here
    }


def _words_of(instruction: dis.Instruction) -> tuple[object, ...]:
    if instruction.opcode in _NAMING and "CELL" not in instruction.opname:
        return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return (instruction[:3],) if instruction.opname.startswith(_OPERATORS) else ()


def _with_constant(code: CodeType, opener: object) -> CodeType:
    constants = [_with_constant(c, opener) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_consts=tuple(opener if type(c) is str and c == OPENER else c for c in constants))
