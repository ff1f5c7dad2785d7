"""Finds the checks in a module, and which of them may be touched at all."""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from fx_passes._fix.flow import Check, checks_in, scopes_in
from fx_passes._fix.formatting import Style, expression_text, statement_text
from fx_passes._fix.kinds import ExprKind, FlowFacts
from fx_passes._fix.planning import CheckPlan, Kept, Replacement, plan_for
from fx_passes._fix.program.project import Project
from fx_passes._fix.syntax import bindings, own_nodes

_SUPPRESSION: re.Pattern[str] = re.compile(r"#\s*((type|pyright|pyrefly): *ignore|pyre-(ignore|fixme))")
_KEEP: re.Pattern[str] = re.compile(r"#.*\btensorlike: *keep\b")


def torch_import(module: ast.Module) -> ast.stmt | None:
    """The first statement that imports torch whatever happens."""
    for statement in module.body:
        if any(meaning.partition(".")[0] == "torch" for _, meaning in bindings(statement)):
            return statement
    return None


def has_star_import(module: ast.Module) -> bool:
    return any(name == "*" for node in own_nodes(module) for name, _ in bindings(node))


def plans_in(
    module: ast.Module, lines: list[str], project: Project | None = None, file: Path = Path()
) -> Iterator[tuple[Check, CheckPlan]]:
    """A plan for each tensor check. `lines` is the module's source, and `file` its place in `project`."""
    imported = torch_import(module)
    starred = [*project.star_sources(file).values()] if project and has_star_import(module) else []
    for scope in scopes_in(module, starred):
        for check, facts in checks_in(scope.node.body, scope.facts_at_entry()):
            plan = plan_for(check, facts, scope)
            if plan is None or _KEEP.search(text := _text_with_comments(check, lines)):
                continue
            obstacle: str | None
            if imported is None or imported.lineno >= check.lineno:
                obstacle = "the file does not import torch at its top level, as tensorlike would"
            elif _SUPPRESSION.search(text):
                obstacle = "it carries a type checker's suppression"
            elif _shares_its_line(check, lines) and not _fits_in_a_line(check, plan):
                obstacle = "it needs a line of its own"
            else:
                obstacle = _objection(project, file, check, plan, facts) if project else None
            yield check, CheckPlan(obstacle=obstacle) if obstacle else plan


def guards_for(file: str, line: int) -> list[str]:
    """The text of the guards for the check at this line, if it has any. It asks nothing of other files."""
    source = "".join(linecache.getlines(file))
    for check, plan in plans_in(ast.parse(source), source.split("\n")):
        if check.lineno <= line <= (check.test.end_lineno or 0) and plan.obstacle is None:
            guards = [_step_text(step, check) for step in plan.steps]
            return guards or [f"tl.is_tensor_like({ast.unparse(each)})" for each in plan.type_tests.values()]
    return []


def _step_text(step: Replacement, check: Check) -> str:
    style = Style("tl", '"', "", sys.maxsize)
    if isinstance(step, Kept):
        return f"{'assert' if isinstance(check, ast.Assert) else 'if'} {expression_text(step.test, style)}"
    gate = "" if step.gate is None else f"if {expression_text(step.gate, style)}: "
    return gate + statement_text(step, style)


def _objection(project: Project, file: Path, check: Check, plan: CheckPlan, facts: FlowFacts) -> str | None:
    if not plan.steps and not plan.type_tests:
        return None
    # A named guard reads a whole tensor's metadata, whatever the check asked, and `len` becomes a shape.
    is_named = any(call.guard not in ("check", "assert_is_tensor_like") for call in plan.calls)
    names = {node.id for node in ast.walk(check.test) if isinstance(node, ast.Name)}
    declared = {name for name in names if facts.kinds.get(name) is ExprKind.DECLARED}
    return project.objection(file, check, declared if is_named or "len" in names else set(), is_named)


def _text_with_comments(check: Check, lines: list[str]) -> str:
    start = check.lineno - 1
    while start > 0 and lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return "\n".join(lines[start : (check.body[-1] if isinstance(check, ast.If) else check).end_lineno])


def _shares_its_line(check: Check, lines: list[str]) -> bool:
    before = lines[check.lineno - 1].encode()[: check.col_offset]
    after = lines[(check.end_lineno or 0) - 1].encode()[check.end_col_offset :]
    return bool(before.strip()) or after.lstrip().startswith(b";")


def _fits_in_a_line(check: Check, plan: CheckPlan) -> bool:
    is_simple = [*plan.steps] == [call for call in plan.calls if call.gate is None]
    return is_simple and len(plan.steps) <= 1 and check.lineno == check.end_lineno
