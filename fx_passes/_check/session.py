"""`CheckSession`: lists and checks units through a worker process, which it replaces when that dies."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from ctypes import c_double
from pathlib import Path
from typing import Any

from fx_passes._check.findings import Outcome, Skip, Unit
from fx_passes._check.settings import Settings
from fx_passes._check.sources import Source, find_sources, import_folders, may_have_units
from fx_passes._check.worker import CRASH_LOG, IMPORT_ALLOWANCE, Request, end_offspring, serve
from tensorlike._internal import Site, author_of

_GLANCE = 0.1  # seconds between two looks at the worker
_LEAVE_OUT = "Mark it `# tensorlike: skip`, or name it under `exclude` in the settings."


class _WorkerLost(Exception):
    def __init__(self, skip: Skip) -> None:
        self.skip = skip


class _Worker:
    """One process, for the files under one import root, so that equal names in two folders never meet."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.root: Path = source.root
        self._settings = settings
        self._folder: tempfile.TemporaryDirectory[str] = tempfile.TemporaryDirectory(
            prefix="tensorlike-", ignore_cleanup_errors=True
        )
        folder = Path(self._folder.name)
        # A fork spares importing torch again, but only on Linux is it safe.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._deadline: c_double = context.RawValue(c_double)
        ours, theirs = context.Pipe()
        self._connection: multiprocessing.connection.Connection = ours
        path = [os.path.abspath(each) for each in [*sys.path, *map(str, import_folders(settings))]]
        path = (
            path
            if "-packages" in str(source.root) and str(source.root) in path
            else [str(source.root), *path]
        )
        self._process: Any = context.Process(
            target=serve, args=(theirs, self._deadline, folder, path, settings)
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about threads, none of which the worker needs
            self._process.start()
        theirs.close()

    def ask(self, request: Request) -> Any:
        self._deadline.value = time.monotonic() + self._settings.timeout * IMPORT_ALLOWANCE
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(request)
            while (left := self._deadline.value - time.monotonic()) > 0:
                if self._connection.poll(min(left, _GLANCE)):
                    answer = self._connection.recv()
                    return self._steady(answer) if isinstance(answer, Outcome) else answer
                if not self._process.is_alive():
                    raise EOFError
            os.kill(self._process.pid, signal.SIGABRT)  # which makes it write down where it is
            self._await_end()
            remedy = f"Raise `timeout` in the settings. Or {_LEAVE_OUT[0].lower()}{_LEAVE_OUT[1:]}"
            seconds = self._settings.timeout * (1 if request.unit else IMPORT_ALLOWANCE)
            raise _WorkerLost(Skip(f"it timed out after {seconds:g} s{self._last_place()}", remedy))
        self._await_end()
        status = self._process.exitcode or 0
        end = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        raise _WorkerLost(Skip(f"its process {end}{self._last_place()}", _LEAVE_OUT))

    def _await_end(self) -> None:
        """`join` would wait for the processes that the user's code has forked too."""
        end = time.monotonic() + 5
        while self._process.is_alive() and time.monotonic() < end:
            time.sleep(_GLANCE / 10)

    def _steady(self, outcome: Outcome) -> Outcome:
        """Takes out of the messages what differs from run to run, or from checkout to checkout."""

        def steady(text: str) -> str:
            text = text.replace(self._folder.name, "<temporary folder>").replace(
                f"({os.getcwd()}{os.sep}", "("
            )
            return re.sub(r" at 0x[0-9a-fA-F]+", "", text)

        findings = tuple(each._replace(problem=steady(each.problem)) for each in outcome.findings)
        skip = outcome.skipped
        return Outcome(findings, None if skip is None else skip._replace(reason=steady(skip.reason)))

    def _last_place(self) -> str:
        log = Path(self._folder.name, CRASH_LOG)
        frames = re.findall(
            r'File "(.+)", line (\d+) in (.+)', log.read_text(errors="replace") if log.exists() else ""
        )
        sites = (Site(file, int(line), name) for file, line, name in frames if author_of(file) == "user")
        return next((f" ({site.location})" for site in sites), "")

    def close(self) -> None:
        end_offspring(self._process.pid)
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._folder.cleanup()


class CheckSession:
    """The check of some files, folders or packages. None of the user's code runs in this process."""

    def __init__(self, targets: Sequence[str], settings: Settings) -> None:
        self._settings = settings
        self.sources: list[Source] = find_sources(targets, settings)
        self._worker: _Worker | None = None
        self._sources: dict[Unit, Source] = {}
        self._lost: dict[Unit, Outcome] = {}

    def units(self) -> list[Unit]:
        return [unit for source in self.sources for unit in self.units_in(source)]

    def units_in(self, source: Source) -> list[Unit]:
        """Imports the file, unless it surely has nothing to check."""
        units: list[Unit] = []
        try:
            units += self._ask(Request(source, None)) if may_have_units(source) else []
        except _WorkerLost as lost:
            units = [Unit(source.module, Site(str(source.file), 1))]
            self._lost[units[0]] = Outcome(
                skipped=lost.skip._replace(reason=f"on import, {lost.skip.reason}")
            )
        self._sources |= dict.fromkeys(units, source)
        return units

    def check(self, unit: Unit) -> Outcome:
        try:
            outcome: Outcome = self._lost.get(unit) or self._ask(Request(self._sources[unit], unit))
        except _WorkerLost as lost:
            return Outcome(skipped=lost.skip)
        return outcome

    def _ask(self, request: Request) -> Any:
        if self._worker is None or self._worker.root != request.source.root:
            self.close()
            self._worker = _Worker(request.source, self._settings)
        try:
            return self._worker.ask(request)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def __enter__(self) -> "CheckSession":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
