"""The outputs of `tensorlike check`: for a person, for a script, and for the two formats of CI services."""

import collections
import importlib.metadata
import json
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fx_passes._check.findings import CODES, Finding, Skip, Unit
from fx_passes._cli import terminal
from fx_passes._cli.terminal import counted, painted, shown_path
from tensorlike._internal import Site


class Report(NamedTuple):
    findings: list[Finding]
    skipped: list[tuple[Unit, Skip]]
    checked: int


def printable(text: str) -> str:
    """Paths and messages are the user's, and must not steer a terminal or start a line of a CI log."""
    return "".join(char if char.isprintable() or char == "\t" else repr(char)[1:-1] for char in text)


def finding_text(finding: Finding) -> str:
    site, colour = finding.site, terminal.RED if finding.effect == "error" else terminal.YELLOW
    label = painted(f"{finding.effect}[{finding.kind}]:", colour)
    source = painted(printable(site.source), terminal.CYAN)
    lines = [f"{_place(site)} {label} {printable(finding.problem)}", f"    {source}"]
    lines += [f"  call: {printable(finding.call)}"] if finding.unit else []
    return "\n".join([*lines, f"  {painted('cure:', terminal.GREEN)} {finding.remedy}"])


def _place(site: Site) -> str:
    return painted(f"{printable(shown_path(site.file))}:{site.line}:", terminal.BOLD)


def _text(report: Report) -> str:
    skipped: dict[Skip, list[Unit]] = {}
    for unit, skip in report.skipped:
        skipped.setdefault(skip, []).append(unit)
    skips = [_skip_text(skip, units) for skip, units in skipped.items()]
    return "\n\n".join([*skips, *map(finding_text, report.findings), _summary(report)])


def _skip_text(skip: Skip, units: list[Unit]) -> str:
    lines = [f"{_place(unit.site)} skipped {printable(unit.name)}" for unit in units]
    return "\n".join(
        [
            *lines,
            f"  why: {printable(skip.reason)}",
            f"  {painted('cure:', terminal.GREEN)} {printable(skip.remedy)}",
        ]
    )


def _summary(report: Report) -> str:
    if not any(report):
        return (
            "Nothing was checked: no function has Spec or jaxtyping annotations, or guards on its arguments."
        )
    effects = collections.Counter(finding.effect for finding in report.findings)
    counts = f"{counted(effects['error'], 'error')}, {counted(effects['warning'], 'warning')}"
    return f"Checked {counted(report.checked, 'function')}: {counts}, {len(report.skipped)} skipped."


def _json(report: Report) -> str:
    findings = [
        {
            "effect": each.effect,
            "kind": each.kind,
            **each.site._asdict(),
            "source": each.site.source,
            "problem": each.problem,
            "cure": each.remedy,
            "called": each.unit,
            "sizes": dict(each.sizes),
            "options": dict(each.options),
        }
        for each in report.findings
    ]
    skipped = [
        {
            "name": unit.name,
            "file": unit.site.file,
            "line": unit.site.line,
            "reason": skip.reason,
            "cure": skip.remedy,
        }
        for unit, skip in report.skipped
    ]
    return json.dumps({"findings": findings, "skipped": skipped, "checked": report.checked}, indent=2)


class _Annotation(NamedTuple):
    """A finding or a skip, as a CI service shows it beside a line."""

    level: str
    code: str
    path: str
    line: int
    message: str


def _annotations(report: Report, skip_level: str) -> list[_Annotation]:
    entries = [
        (
            each.effect,
            each.kind,
            each.site,
            [each.problem, each.unit and f"call: {each.call}", f"cure: {each.remedy}"],
        )
        for each in report.findings
    ]
    skips = [
        (skip_level, "skipped", unit.site, [f"skipped {unit.name}: {skip}"]) for unit, skip in report.skipped
    ]
    return [
        _Annotation(
            level,
            code,
            Path(shown_path(site.file)).as_posix(),
            site.line,
            "\n".join(map(printable, filter(None, lines))),
        )
        for level, code, site, lines in [*entries, *skips]
    ]


def _github(report: Report) -> str:
    def escaped(text: str, special: str = "") -> str:
        return printable("".join(f"%{ord(each):02X}" if each in "%\r\n" + special else each for each in text))

    commands = [
        f"::{each.level} file={escaped(each.path, ':,')},line={each.line},title=tensorlike {each.code}"
        f"::{escaped(each.message)}"
        for each in _annotations(report, "notice")
    ]
    return "\n".join([*commands, _summary(report)])


def _sarif(report: Report) -> str:
    def location(annotation: _Annotation) -> dict[str, object]:
        path = Path(annotation.path)
        uri = path.as_uri() if path.is_absolute() else urllib.parse.quote(os.fsencode(annotation.path))
        return {
            "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": annotation.line}}
        }

    meanings = {**CODES, "skipped": "A function or a file could not be checked."}
    rules = [{"id": code, "shortDescription": {"text": text}} for code, text in meanings.items()]
    driver = {"name": "tensorlike", "version": importlib.metadata.version("tensorlike"), "rules": rules}
    results = [
        {
            "ruleId": each.code,
            "level": each.level,
            "message": {"text": each.message.replace("{", "{{").replace("}", "}}")},  # `{0}` is a placeholder
            "locations": [location(each)],
        }
        for each in _annotations(report, "note")
    ]
    return json.dumps(
        {"version": "2.1.0", "runs": [{"tool": {"driver": driver}, "results": results}]}, indent=2
    )


FORMATS: dict[str, Callable[[Report], str]] = {
    "text": _text,
    "json": _json,
    "github": _github,
    "sarif": _sarif,
}
