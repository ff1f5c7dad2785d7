"""`--tensorlike-check`: a test for each function that `tensorlike check` would check."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import pytest

from fx_passes._check.findings import Unit
from fx_passes._check.session import CheckSession
from fx_passes._check.settings import Settings, SettingsError, read_settings
from fx_passes._check.sources import Source, SourceError
from fx_passes._cli.check import finding_text

_CHECKS: pytest.StashKey[tuple[CheckSession, Settings]] = pytest.StashKey()


class Checking:
    def __init__(self, targets: list[str]) -> None:
        self._targets = targets

    def pytest_configure(self, config: pytest.Config) -> None:
        config.addinivalue_line("markers", "tensorlike: a check that --tensorlike-check has collected")

    @pytest.hookimpl(tryfirst=True)  # so that `-k` and `-m` select among these too
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        try:
            settings = read_settings(session.config.rootpath)
            checks = CheckSession(self._targets, settings)
        except (SettingsError, SourceError) as error:
            raise pytest.UsageError(f"--tensorlike-check: {error}") from None
        session.stash[_CHECKS] = checks, settings
        session.config.add_cleanup(checks.close)
        files = [CheckedFile.from_parent(session, path=each.file, source=each) for each in checks.sources]
        found = [item for file in files for item in session.genitems(file)]
        if not found:
            warnings.warn(f"{', '.join(self._targets)} has no shape annotations to check", stacklevel=1)
        # They go first, since their worker is forked, and a test may start threads.
        items[:0] = found


class CheckedFile(pytest.File):
    def __init__(self, *, source: Source, parent: pytest.Session, path: Path, fspath: None = None) -> None:
        super().__init__(path=path, parent=parent)
        self._source = source

    def collect(self) -> Iterator[pytest.Item]:
        for unit in self.session.stash[_CHECKS][0].units_in(self._source):
            yield Check.from_parent(self, name=f"tensorlike[{unit.name}]", unit=unit)


class Check(pytest.Item):
    def __init__(self, *, unit: Unit, name: str, parent: CheckedFile) -> None:
        super().__init__(name, parent)
        self._unit = unit
        self.add_marker("tensorlike")

    def runtest(self) -> None:
        checks, settings = self.session.stash[_CHECKS]
        outcome = checks.check(self._unit)
        failures = outcome.findings if settings.strict else outcome.errors
        if failures:
            pytest.fail("\n\n".join(map(finding_text, failures)), pytrace=False)
        for finding in outcome.findings:
            warnings.warn_explicit(finding_text(finding), UserWarning, finding.site.file, finding.site.line)
        if outcome.skipped is not None and settings.strict:
            pytest.fail(f"not checked: {outcome.skipped}", pytrace=False)
        if outcome.skipped is not None:
            pytest.skip(f"{self._unit.name}: {outcome.skipped}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._unit.site.line - 1, self.name
