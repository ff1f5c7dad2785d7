"""Holds both tracers, every pass and every lowering target against eager, on generated programs."""

import argparse
import collections
import concurrent.futures
import contextlib
import functools
import gc
import logging
import multiprocessing
import pathlib
import sys
import textwrap

import torch

from tools.fuzz.programs.forms import TOPICS
from tools.fuzz.programs.generating import generated
from tools.fuzz.programs.judging import Fault, Tally, Trial, with_sources
from tools.fuzz.programs.planted import PLANTS
from tools.fuzz.programs.program import Program
from tools.fuzz.programs.shrinking import shrunk
from tools.fuzz.programs.stages import STAGES

_PROGRAMS = ("tried", "made", "refused", "hangs", "crashes", "raises", "wrong")
_CALLS = ("agreed", "rejected", "not served", "let through")
_LEAST_TRACED = 0.95
_REPLAY = """
if __name__ == "__main__":
    from tools.fuzz.programs.judging import Trial, with_sources
    from tools.fuzz.programs.program import Call, Program

    program = {program!r}
    for fault in Trial(program).run(with_sources({stage!r})).faults:
        print(*fault, sep=": ")
"""


def examined(options: argparse.Namespace, seed: int) -> tuple[Tally, list[str]]:
    """The tally of one seed, and a report of each of its faults."""
    chosen = [name for stage in options.stage for name in with_sources(stage)]
    names = chosen or [name for name, stage in STAGES.items() if stage.takes(seed)]
    with PLANTS[options.plant]() if options.plant else contextlib.nullcontext():
        trial, reports = Trial(generated(seed, options.length, options.topic)).run(names), []
        for fault in trial.faults:
            smallest = (
                (trial.program, fault)
                if options.no_shrink or fault.kind == "hangs"
                else shrunk(trial.program, fault)
            )
            reports.append(_report(seed, *smallest, options.save))
    return trial.tally, reports


def _report(seed: int, program: Program, fault: Fault, folder: pathlib.Path | None) -> str:
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        script = program.source + "\n" + _REPLAY.format(program=program, stage=fault.stage)
        (folder / f"seed_{seed}_{fault.stage.replace(',', '').replace(' ', '_')}.py").write_text(script)
    examples = "; ".join(example.arguments for example in program.examples)
    code = program.source[program.source.index("    def forward") :]
    text = f"{fault.detail[:1000]}\ntraced with paths={program.paths!r} on {examples}\n{code}"
    return f"seed {seed}: {fault.stage} {fault.kind}: " + textwrap.indent(text, "  ").lstrip()


def _print(tally: Tally) -> None:
    print(f"{'':22}{'programs':>9}{'':54}{'calls':>12}")
    print(f"{'stage':22}", *(f"{e:>8}" for e in _PROGRAMS), *(f"{e:>11}" for e in _CALLS), f"{'ms each':>8}")
    for name in STAGES:
        if tried := tally[name, "tried"]:
            programs, calls = (
                (f"{tally[name, e]:8}" for e in _PROGRAMS),
                (f"{tally[name, e]:11}" for e in _CALLS),
            )
            print(f"{name:22}", *programs, *calls, f"{tally[name, 'ms'] / tried:8.0f}")
    for (name, event), count in tally.most_common():
        if event.startswith("refused:") and name != "stock":
            print(f"{count:6} {name} {event}")


def _warm_up() -> None:
    """Loads what the passes load on first use, once for all processes, and spares the collector it."""
    torch.set_num_threads(1)
    Trial(generated(1, length=8)).run(["trace", "verify"])
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.fuzz.programs", description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1000, help="how many programs to try")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the seed of the first")
    parser.add_argument("--jobs", type=int, default=2, help="how many processes to use")
    parser.add_argument(
        "--stage",
        action="append",
        default=[],
        choices=STAGES,
        help="run this on every program, and no others",
    )
    parser.add_argument("--length", type=int, help="about how many statements each program has")
    parser.add_argument("--topic", action="append", default=[], choices=TOPICS, help="give each program this")
    parser.add_argument("--plant", choices=PLANTS, help="break this part of the library first")
    parser.add_argument("--no-shrink", action="store_true", help="report programs as they were generated")
    parser.add_argument("--save", type=pathlib.Path, help="a folder that gets a script for each fault")
    options = parser.parse_args()
    total: Tally = collections.Counter()
    seeds, faults = range(options.first, options.first + options.count), 0
    logging.disable(logging.ERROR)  # torch's compilers log each thing that they cannot do
    _warm_up()
    pool = concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
    with contextlib.suppress(KeyboardInterrupt):  # an interrupted run prints its tally too
        for tally, reports in pool.map(functools.partial(examined, options), seeds, chunksize=5):
            total += tally
            faults += len(reports)
            for report in reports:
                print(report, flush=True)
    pool.shutdown(cancel_futures=True)
    _print(total)
    return int(faults > 0 or total["trace", "made"] < _LEAST_TRACED * total["trace", "tried"])


if __name__ == "__main__":
    sys.exit(main())
