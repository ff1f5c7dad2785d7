"""The process in which the user's code runs."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from ctypes import c_double
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from fx_passes._check.comments import is_ignored
from fx_passes._check.discovery import Discovered, discover
from fx_passes._check.examination import examine
from fx_passes._check.findings import Outcome, Unit
from fx_passes._check.settings import Settings
from fx_passes._check.sources import Source
from fx_passes._check.targets import Target
from tensorlike import set_level

IMPORT_ALLOWANCE = 4  # an import may take this many times as long as a call
CRASH_LOG = "crash.log"


class Request(NamedTuple):
    """Asks for the outcome of a unit, or without one for the units of the file."""

    source: Source
    unit: Unit | None


def serve(
    connection: Connection, deadline: c_double, folder: Path, path: list[str], settings: Settings
) -> None:
    """Answers requests until the connection closes. The parent kills this process at the `deadline`."""
    _detach(folder, path)
    files: dict[Source, Discovered] = {}
    pid: int = os.getpid()
    work: Path = folder.joinpath(*["work"] * 4)  # so deep that a write to `../../logs` stays inside too

    def allow(seconds: float = settings.timeout) -> None:
        """Comes before and after each piece of the user's code."""
        if os.getpid() != pid:  # that code has forked, and only one process may answer
            os._exit(0)
        work.mkdir(parents=True, exist_ok=True)
        os.chdir(work)
        torch.set_default_device(None)
        deadline.value = time.monotonic() + seconds

    while True:
        source, unit = connection.recv()
        _limit_memory(settings.memory)
        if source not in files:
            allow(settings.timeout * IMPORT_ALLOWANCE)
            sys.argv = [str(source.file)]
            files[source] = discover(source, settings)
        allow()
        if unit is None:
            connection.send(list(files[source]))
            continue
        found = files[source].get(unit) or next(iter(files[source].values()))  # the import may fail this time
        set_level("values")
        outcome = examine(found, settings.runs, allow) if isinstance(found, Target) else found
        allow()
        shown = [
            each for each in outcome.findings if each.kind not in settings.ignore and not is_ignored(each)
        ]
        connection.send(Outcome(tuple(shown), outcome.skipped))


def _detach(folder: Path, path: list[str]) -> None:
    """Cuts the user's code off from the terminal, the working folder and the GPUs."""
    gc.freeze()  # spares the collector, and so the memory shared with the parent, all that torch has loaded
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    if sys.platform != "win32":
        os.setsid()
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    sys.stdin = sys.stdout = sys.stderr = open(nothing, "r+", encoding="utf-8", errors="replace")  # noqa: SIM115
    faulthandler.enable(os.open(folder / CRASH_LOG, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
    warnings.simplefilter("ignore")
    os.environ.update(CUDA_VISIBLE_DEVICES="", MPLBACKEND="agg", PYTHONBREAKPOINT="0")
    sys.path[:], sys.dont_write_bytecode = path, True
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(0)


def _exit_with_parent(folder: Path) -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        end_offspring(os.getpid())
        os._exit(1)


def end_offspring(worker: int) -> None:
    """Ends a worker together with the processes that the user's code has started."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(worker, signal.SIGKILL)


def _limit_memory(gibibytes: float) -> None:
    """Lets the process grow by that much. Only Linux enforces such a limit."""
    if sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        wanted, hard = used + int(gibibytes * 2**30), resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard < 0 else min(wanted, hard), hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
