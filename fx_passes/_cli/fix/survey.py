"""Finds the checks in a module, and which of them may be touched at all."""

import ast
import functools
import re
from collections.abc import Iterator

from fx_passes._cli.fix.flow import Check, scopes_in, statements_with_facts
from fx_passes._cli.fix.names import Names, bindings, path_of
from fx_passes._cli.fix.planning import GuardCall, Plan, plan_for

_SUPPRESSION: re.Pattern[str] = re.compile(r"#\s*((type|pyright|pyrefly): *ignore|pyre-(ignore|fixme))")
_KEEP: re.Pattern[str] = re.compile(r"#.*\btensorlike: *keep\b")
_COMPILER: re.Pattern[str] = re.compile(
    r"torch\.jit\.(script|script_method|script_if_tracing|export|ScriptModule)|(triton|numba)\..*jit"
)


def torch_import(module: ast.Module) -> ast.stmt | None:
    """The first statement that imports torch whatever happens."""
    for statement in module.body:
        if any(meaning.partition(".")[0] == "torch" for _, meaning in bindings(statement)):
            return statement
    return None


def plans_in(module: ast.Module, lines: list[str]) -> Iterator[tuple[Check, Plan]]:
    """A plan for each tensor check. `lines` is the module's source."""
    compiled = functools.cache(lambda: _compiled(module))
    imported = torch_import(module)
    for scope in scopes_in(module):
        for check, facts in statements_with_facts(scope):
            plan = plan_for(check, facts, scope)
            text = _text_with_comments(check, lines) if plan else ""
            if plan is None or _KEEP.search(text):
                continue
            if imported is None or imported.lineno >= check.lineno:
                plan = Plan([], {}, "the file does not import torch at its top level, as tensorlike would")
            elif any(node.lineno <= check.lineno <= (node.end_lineno or 0) for node in compiled()):
                plan = Plan([], {}, "TorchScript or another compiler reads this code, and cannot read guards")
            elif _SUPPRESSION.search(text):
                plan = Plan([], {}, "it carries a type checker's suppression")
            elif _shares_its_line(check, lines) and not _fits_in_a_line(check, plan):
                plan = Plan([], {}, "it needs a line of its own")
            yield check, plan


def _text_with_comments(check: Check, lines: list[str]) -> str:
    start = check.lineno - 1
    while start > 0 and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return "\n".join(lines[start : (check.body[-1] if isinstance(check, ast.If) else check).end_lineno])


def _shares_its_line(check: Check, lines: list[str]) -> bool:
    before = lines[check.lineno - 1].encode()[: check.col_offset]
    after = lines[(check.end_lineno or 0) - 1].encode()[check.end_col_offset :]
    return bool(before.strip()) or after.lstrip().startswith(b";")


def _fits_in_a_line(check: Check, plan: Plan) -> bool:
    is_simple = all(isinstance(step, GuardCall) and step.gate is None for step in plan.steps)
    return is_simple and len(plan.steps) <= 1 and check.lineno == check.end_lineno


def _compiled(module: ast.Module) -> list[ast.stmt]:
    """The functions and classes that this file hands to a compiler, and those that they name."""
    names: Names = Names(module)
    nodes = list(ast.walk(module))
    definitions = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))]

    def is_compiler(node: ast.expr) -> bool:
        return (
            _COMPILER.fullmatch(names.resolve(node.func if isinstance(node, ast.Call) else node)) is not None
        )

    found = {
        node
        for node in definitions
        if any(map(is_compiler, [*node.decorator_list, *getattr(node, "bases", ())]))
    }
    pending: list[ast.AST] = [
        *found,
        *(node for node in nodes if isinstance(node, ast.Call) and is_compiler(node)),
    ]
    while pending:
        named = {path_of(node).removeprefix("self.") for node in ast.walk(pending.pop())}
        reached = {node for node in definitions if node.name in named} - found
        found |= reached
        pending += reached
    return list(found)
