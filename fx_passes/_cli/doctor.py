"""`tensorlike doctor`: all that stands between a model and a correct graph, in one run."""

import ast
import collections
import contextlib
import json
import linecache
import sys
from collections.abc import Sequence

from fx_passes._cli import terminal
from fx_passes._cli.inputs import inputs_for, own_failure
from fx_passes._cli.targets import load
from fx_passes._cli.terminal import counted, painted, shown_path
from fx_passes._doctor.examination import examine
from fx_passes._fix.find_checks import plans_in
from fx_passes._fix.formatting import Style, statement_text
from fx_passes._fix.planning import GuardCall
from fx_passes._sandbox.diagnostics import Diagnostic, Effect
from fx_passes._sandbox.sites import is_users

_OF_CHECKS = ("size decision", "dtype or device decision", "type check", "len", "iteration")
# The colour and the label of each effect.
_EFFECTS: dict[Effect, tuple[str, str]] = {
    "stops": (terminal.RED, "stops the tracer"),
    "silent": (terminal.YELLOW, "silently wrong"),
    "error": (terminal.RED, "error"),
    "warning": (terminal.YELLOW, "warning"),
}


def run(target: str, texts: Sequence[str], as_json: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the model's own printing
        model, built = load(target)
        inputs = inputs_for(model, texts, built)
        findings, skipped = examine(model, inputs, own_failure(model, inputs))
    findings = [each._replace(remedy=_conversion(each) or each.remedy) for each in findings]
    if as_json:
        print(
            json.dumps(
                {"target": target, "findings": [*map(_fields, findings)], "skipped": skipped}, indent=2
            )
        )
    else:
        print(*map(_text, findings), "\n".join([*skipped, _verdict(findings)]), sep="\n\n")
    return terminal.FINDINGS if findings else terminal.CLEAN


def _conversion(entry: Diagnostic) -> str | None:
    """The very guard for this line, if `fix` can write one."""
    if entry.kind not in _OF_CHECKS or not is_users(entry.site.file):
        return None
    source = "".join(linecache.getlines(entry.site.file))
    for check, plan in plans_in(ast.parse(source), source.split("\n")):
        if check.lineno <= entry.site.line <= (check.test.end_lineno or 0) and plan.obstacle is None:
            style = Style("tl", '"', "", sys.maxsize)
            guards = [statement_text(step, style) for step in plan.steps if isinstance(step, GuardCall)]
            guards = guards or [
                f"tl.is_tensor_like({ast.unparse(each)})" for each in plan.type_tests.values()
            ]
            return f"Use {' and '.join(guards)}, which `tensorlike fix` writes where that is safe."
    return None


def _fields(finding: Diagnostic) -> dict[str, object]:
    site, problem, kind, effect, cure, _ = finding
    return {
        "effect": effect,
        "kind": kind,
        **site._asdict(),
        "source": site.source,
        "problem": problem,
        "cure": cure,
    }


def _text(finding: Diagnostic) -> str:
    site, (colour, label) = finding.site, _EFFECTS[finding.effect]
    place = f"{shown_path(site.file)}:{site.line}:" if site.file else "model:"
    lines = [f"{painted(place, terminal.BOLD)} {painted(label + ':', colour)} {finding.problem}"]
    if site.source:
        lines.append("    " + painted(site.source, terminal.CYAN))
    if finding.remedy:
        lines.append(f"  {painted('cure:', terminal.GREEN)} {finding.remedy}")
    return "\n".join(lines)


def _verdict(findings: list[Diagnostic]) -> str:
    if not findings:
        return painted("No findings on this example's path.", terminal.GREEN)
    effects = collections.Counter(finding.effect for finding in findings)
    counts = [f"{label}: {effects[effect]}" for effect, (_, label) in _EFFECTS.items() if effect in effects]
    return f"{counted(len(findings), 'finding')} ({', '.join(counts)})."
