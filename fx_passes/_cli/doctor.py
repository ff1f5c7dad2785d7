"""`tensorlike doctor`: all that stands between a model and a correct graph, in one run."""

import collections
import contextlib
import json
import sys
from collections.abc import Sequence

from fx_passes._cli import terminal
from fx_passes._cli.inputs import inputs_for, own_failure
from fx_passes._cli.targets import load
from fx_passes._cli.terminal import counted, painted, shown_path
from fx_passes._doctor.examination import examine
from fx_passes._sandbox.code.diagnostics import Diagnostic, Effect

# The colour and the label of each effect.
_EFFECTS: dict[Effect, tuple[str, str]] = {
    "stops": (terminal.RED, "stops the tracer"),
    "silent": (terminal.YELLOW, "silently wrong"),
    "error": (terminal.RED, "error"),
    "warning": (terminal.YELLOW, "warning"),
}


def run(target: str, texts: Sequence[str], as_json: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the model's own printing
        model, built = load(target, has_inputs=bool(texts))
        inputs = inputs_for(model, texts, built)
        findings, skipped = examine(model, inputs, own_failure(model, inputs))
    if as_json:
        listed = [_fields(finding) for finding in findings]
        print(json.dumps({"target": target, "findings": listed, "skipped": skipped}, indent=2))
    else:
        print(*map(_text, findings), "\n".join([*skipped, _verdict(findings)]), sep="\n\n")
    return terminal.FINDINGS if findings else terminal.CLEAN


def _fields(finding: Diagnostic) -> dict[str, object]:
    place = {**finding.site._asdict(), "source": finding.site.source}
    words = {"problem": finding.problem, "cure": finding.remedy}
    return {"effect": finding.effect, "kind": finding.kind, **place, **words}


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
