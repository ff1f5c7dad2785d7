"""`tensorlike doctor`: all that stands between a model and a correct graph, in one run."""

import ast
import contextlib
import json
import linecache
import sys
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx.proxy import TraceError

from fx_passes._cli import terminal
from fx_passes._cli.graphs import Graph, graph_by_example, graph_without_data, own_failure
from fx_passes._cli.inputs import inputs_for
from fx_passes._cli.targets import load
from fx_passes._cli.terminal import counted, one_line, painted, shown_path
from fx_passes._doctor.diagnose import diagnose
from fx_passes._fix.find_checks import plans_in
from fx_passes._fix.formatting import Style, statement_text
from fx_passes._fix.planning import GuardCall
from fx_passes._passes.verify import findings
from fx_passes._sandbox.sites import Site, is_users, site_of_error

# The colour and the label of each effect.
_EFFECTS: dict[str, tuple[str, str]] = {
    "stops": (terminal.RED, "stops the tracer"),
    "silent": (terminal.YELLOW, "silently wrong"),
    "error": (terminal.RED, "error"),
    "warning": (terminal.YELLOW, "warning"),
}
_OF_CHECKS = ("size decision", "dtype or device decision", "type check", "len", "iteration")


class Entry(NamedTuple):
    """One finding. The fields are the keys of the JSON output."""

    effect: str
    kind: str
    file: str
    line: int
    function: str
    source: str
    problem: str
    cure: str = ""


def run(target: str, texts: Sequence[str], as_json: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the model's own printing
        entries, skipped = _examine(target, texts)
    if as_json:
        listed = [entry._asdict() for entry in entries]
        print(json.dumps({"target": target, "findings": listed, "skipped": skipped}, indent=2))
    else:
        print(*map(_entry_text, entries), _conclusion(entries, skipped), sep="\n\n")
    return terminal.FINDINGS if entries else terminal.CLEAN


def _examine(target: str, texts: Sequence[str]) -> tuple[list[Entry], list[str]]:
    """The findings, and which parts of the examination could not be made."""
    model, built = load(target)
    inputs = inputs_for(model, texts, built)
    if (failure := own_failure(model, inputs)) is not None:
        site = site_of_error(failure.__traceback__) or Site()
        entry = _entry("error", "example", site, f"on the example, the model raises {one_line(failure)}")
        graph = graph_without_data(model, inputs.specs)
        skipped = ["Tracing was not examined, since the example does not get through the model."]
        verified = _verified(graph) if graph else []
        is_told = any(
            (each.effect, each.file, each.line) == ("error", site.file, site.line) for each in verified
        )
        return verified if is_told else [entry, *verified], skipped
    entries = [Entry(**fault._asdict()) for fault in diagnose(model, *inputs.call)]
    entries = [entry._replace(cure=_conversion(entry) or entry.cure) for entry in entries]
    try:
        return entries + _verified(graph_by_example(model, inputs)), []
    except TraceError as refusal:
        return entries, [
            f"Shapes were not verified, since there is no graph: {' '.join(str(refusal).split())}"
        ]


def _verified(graph: Graph) -> list[Entry]:
    return [
        _entry(each.severity, "verify", Site(each.file, each.line, each.function), each.message)
        for each in findings(*graph)
    ]


def _entry(effect: str, kind: str, site: Site, problem: str) -> Entry:
    return Entry(effect, kind, site.file, site.line, site.function, site.source, problem)


def _conversion(entry: Entry) -> str | None:
    """The very guard for this line, if `fix` can write one."""
    if entry.kind not in _OF_CHECKS or not is_users(entry.file):
        return None
    source = "".join(linecache.getlines(entry.file))
    for check, plan in plans_in(ast.parse(source), source.split("\n")):
        if check.lineno <= entry.line <= (check.test.end_lineno or 0) and plan.obstacle is None:
            style = Style("tl", '"', "", sys.maxsize)
            guards = [statement_text(step, style) for step in plan.steps if isinstance(step, GuardCall)]
            guards = guards or [
                f"tl.is_tensor_like({ast.unparse(each)})" for each in plan.type_tests.values()
            ]
            return f"Use {' and '.join(guards)}, which `tensorlike fix` writes where that is safe."
    return None


def _entry_text(entry: Entry) -> str:
    colour, label = _EFFECTS[entry.effect]
    place = f"{shown_path(entry.file)}:{entry.line}:" if entry.file else "model:"
    lines = [f"{painted(place, terminal.BOLD)} {painted(label + ':', colour)} {entry.problem}"]
    if entry.source:
        lines.append("    " + painted(entry.source, terminal.CYAN))
    if entry.cure:
        lines.append(f"  {painted('cure:', terminal.GREEN)} {entry.cure}")
    return "\n".join(lines)


def _conclusion(entries: list[Entry], skipped: list[str]) -> str:
    effects = [entry.effect for entry in entries]
    counts = [
        f"{label}: {effects.count(effect)}" for effect, (_, label) in _EFFECTS.items() if effect in effects
    ]
    if entries:
        verdict = f"{counted(len(entries), 'finding')} ({', '.join(counts)})."
    else:
        verdict = painted("No findings on this example's path.", terminal.GREEN)
    return "\n".join([*skipped, verdict])
