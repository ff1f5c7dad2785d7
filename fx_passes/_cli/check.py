"""`tensorlike check`: checks each annotated function of some files, and prints what it finds."""

import dataclasses
import glob
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from fx_passes._check.findings import Finding, Skip, Unit
from fx_passes._check.session import CheckSession
from fx_passes._check.settings import Settings, SettingsError, read_settings, settings_in
from fx_passes._check.sources import SourceError
from fx_passes._cli import terminal
from fx_passes._cli.check_formats import FORMATS, Report, finding_text, printable
from fx_passes._cli.terminal import UsageError, counted, note

__all__ = ["finding_text", "run"]


def run(paths: Sequence[str], output_format: str | None, config: Path | None, **options: object) -> int:
    try:
        settings = _settings(config, options)
        targets = [*paths] or settings.targets()
        if not targets:
            raise UsageError("name a file, a folder or a package, or list them under `paths` in the settings")
        with CheckSession(targets, settings) as session:
            report = _checked(session)
    except (SettingsError, SourceError) as error:
        raise UsageError(str(error)) from None
    encoding = sys.stdout.encoding or "utf-8"  # which may lack a character of a path or a message
    print(FORMATS[output_format or "text"](report).encode(encoding, "backslashreplace").decode(encoding))
    failed = [each for each in report.findings if settings.strict or each.effect == "error"]
    return terminal.FINDINGS if failed or (settings.strict and report.skipped) else terminal.CLEAN


def _settings(config: Path | None, options: dict[str, object]) -> Settings:
    """The command line replaces the file's numbers, and adds to its lists."""
    settings = read_settings(Path.cwd()) if config is None else settings_in(config)
    if settings is None:
        raise UsageError(f"{config} has no section [tool.tensorlike] or [tensorlike]")
    given = {
        name: ",".join(value) if isinstance(value, list) else value
        for name, value in options.items()
        if value not in (None, False)
    }
    more = dataclasses.replace(settings, exclude=(), ignore=()).replace(given)
    here = tuple(os.path.join(glob.escape(os.getcwd()), each) for each in more.exclude)
    return dataclasses.replace(
        more, exclude=settings.exclude + more.exclude + here, ignore=settings.ignore + more.ignore
    )


def _checked(session: CheckSession) -> Report:
    findings: dict[object, Finding] = {}
    skipped: list[tuple[Unit, Skip]] = []
    checked, total = 0, len(session.sources)
    note(f"Checking {counted(total, 'file')}. This imports and runs your code.")
    try:
        for done, source in enumerate(session.sources):
            _show_progress(f"[{done + 1}/{total}] {source.module}")
            for unit in session.units_in(source):
                _show_progress(f"[{done + 1}/{total}] {unit.name}")
                outcome = session.check(unit)
                # Each caller of a faulty function finds the fault again.
                for finding in outcome.findings:
                    key = (finding.site.file, finding.site.line, finding.kind == "comment")
                    known = findings.setdefault(key, finding)
                    if _weight(finding) > _weight(known):
                        findings[key] = finding
                skipped += [] if outcome.skipped is None else [(unit, outcome.skipped)]
                checked += outcome.skipped is None and unit.name != source.module
    finally:
        _show_progress("")
    return Report(sorted(findings.values(), key=lambda each: each.site), skipped, checked)


def _weight(finding: Finding) -> tuple[bool, bool]:
    """An error comes before a warning, and a direct call before one through a caller."""
    return finding.effect == "error", finding.unit.endswith(finding.site.function)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(
            f"\r\x1b[K{printable(text)[: shutil.get_terminal_size().columns - 2]}",
            end="",
            file=sys.stderr,
            flush=True,
        )
