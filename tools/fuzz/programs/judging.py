"""Holds the stages of one program against eager."""

import collections
import contextlib
import io
import re
import signal
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlike import GuardError
from tools.fuzz.programs.observing import Outcome, change, difference, observed
from tools.fuzz.programs.program import Call, Program
from tools.fuzz.programs.stages import REFUSALS, STAGES, Stage

Tally = collections.Counter[tuple[str, str]]  # by stage and event
_MOST_SECONDS = 10
# How a graph says that it does not serve a call, as opposed to finding the call at fault.
_NOT_SERVED = re.compile(
    r"assumed at|holds only|trace it again|trace again|a proof|pass again|`also`|no graph for"
)


class Fault(NamedTuple):
    stage: str
    kind: str  # "wrong" is silent; "raises" is an error where eager has none; "crashes" is one in the making
    detail: str


class Trial:
    """One program, its modules, and what became of them."""

    def __init__(self, program: Program) -> None:
        self.program, self.model = program, program.model()
        self.tally: Tally = collections.Counter()
        self.faults: list[Fault] = []
        self.modules: dict[str, Any] = {"": self.model}
        self._references: dict[tuple[Call, ...], list[Outcome]] = {}
        self._served: dict[tuple[str, tuple[Call, ...]], set[int]] = {}

    def run(self, names: Collection[str]) -> "Trial":
        """Runs the named stages, each only if its source was made and has no fault."""
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            for stage in STAGES.values():
                if stage.name in names and stage.source in self.modules and stage.covers(self.program):
                    start = time.process_time()
                    seconds = _MOST_SECONDS * (6 if stage.is_foreign else 1)
                    try:
                        with limited(seconds):
                            self._try(stage)
                    except TooSlow:
                        self._note(Fault(stage.name, "hangs", f"it takes over {seconds} s"))
                    self.tally[stage.name, "ms"] += round(1000 * (time.process_time() - start))
        return self

    def _try(self, stage: Stage) -> None:
        self.tally[stage.name, "tried"] += 1
        self._reset()
        try:
            module = stage.make(self.modules[stage.source], self.program)
        except REFUSALS as refusal:
            self.tally[stage.name, "refused"] += 1
            self.tally[stage.name, f"refused: {_gist(refusal)}"] += 1
            return
        except Exception as error:  # noqa: BLE001 - whatever escapes is the finding
            fault: Fault | None = Fault(stage.name, "crashes", f"{_gist(error)}\n{error}")
        else:
            self.tally[stage.name, "made"] += 1
            if stage.runs_the_model:
                self._reset()
            fault = self._compare(stage, module)
        if fault is None:
            self.modules[stage.name] = module
        else:
            self._note(fault)

    def _note(self, fault: Fault) -> None:
        self.faults.append(fault)
        self.tally[fault.stage, fault.kind] += 1

    def _compare(self, stage: Stage, module: Any) -> Fault | None:
        calls = self._calls_for(stage)
        served = self._served[stage.name, calls] = set()
        owner = module if stage.is_copy and "state" in stage.aspects else self.model
        if calls not in self._references:
            self._references[calls] = _eager_run(self.program.model(), calls)
        references = self._references[calls]
        for index, (call, expected) in enumerate(zip(calls, references, strict=True)):
            change(self.model, call)
            got = _step(module, owner, call)
            event, detail = self._verdict(stage, got, expected, index, calls)
            if detail:
                return Fault(stage.name, event, f"{detail}\non call {index}: {call}")
            self.tally[stage.name, event] += 1
            if event == "agreed":
                served.add(index)
            elif stage.is_copy and _has_state(references):
                break  # a call that raises may stop anywhere, and a copy cannot be brought back in step
            elif not stage.is_copy and (_has_state(references) or got.error is None):
                self._reset()
                _eager_run(self.model, calls[: index + 1])
        return None

    def _verdict(
        self, stage: Stage, got: Outcome, expected: Outcome, index: int, calls: tuple[Call, ...]
    ) -> tuple[str, str | None]:
        """What to count for one call, and for a fault, its description."""
        if got.error is None and expected.error is None:
            found = difference(got.seen, expected.seen, stage.aspects, stage.tolerance)
            return ("wrong" if found else "agreed"), found
        if got.error is None:
            is_guard = isinstance(expected.error, GuardError)
            if not stage.keeps_checks or (stage.is_foreign and not is_guard):
                return "let through", None
            return "wrong", f"accepts what eager rejects with {_gist(expected.error)}\n{expected.error}"
        if expected.error is not None:
            return "rejected", None
        said = str(got.error)
        is_explained = isinstance(got.error, REFUSALS) or _NOT_SERVED.search(said) or stage.is_foreign
        has_changed = any(call.change for call in calls[: index + 1])
        # A pass must serve what its source serves, and every module must serve the example.
        must_serve = index == 0 or (index in self._served.get((stage.source, calls), ()) and not has_changed)
        if index not in self._served.get((stage.source, calls), [index]):
            return "not served", None  # nor by the source; a pass may change which guard says so
        if is_explained and (not must_serve or (index and stage.is_foreign)):
            return "not served", None
        return "raises", f"{_gist(got.error)}\n{said}"

    def _calls_for(self, stage: Stage) -> tuple[Call, ...]:
        return tuple(
            call._replace(
                with_gradients=call.with_gradients and "gradient" in stage.aspects,
                change="" if stage.is_copy else call.change,
            )
            for call in self.program.calls
        )

    def _reset(self) -> None:
        torch.default_generator.manual_seed(0)
        self.model.reset()


class TooSlow(BaseException):
    """No `except Exception` may take this for an error of the program."""


@contextlib.contextmanager
def limited(seconds: float) -> Iterator[None]:
    """Ends the block once it has had that much CPU time."""

    def stop(*_: object) -> None:
        raise TooSlow

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _step(module: Callable[..., object], owner: Any, call: Call) -> Outcome:
    """One call, after which no gradient leads back into it, as in a training loop."""
    outcome = observed(module, owner, call)
    for name in ("last", "total"):
        if isinstance(value := getattr(owner, name, None), Tensor) and value.requires_grad:
            setattr(owner, name, value.detach())
    return outcome


def _eager_run(model: Any, calls: tuple[Call, ...]) -> list[Outcome]:
    outcomes = []
    for call in calls:
        change(model, call)
        outcomes.append(_step(model, model, call))
    return outcomes


def _has_state(outcomes: list[Outcome]) -> bool:
    return any(path.startswith("state") for path in outcomes[0].seen)


def _gist(error: object) -> str:
    """An error without its numbers and places, so that those of one kind can be counted together."""
    return f"{type(error).__name__}: " + re.sub(r"\d+", "#", str(error).strip().partition("\n")[0])[:90]


def with_sources(name: str) -> list[str]:
    return [*with_sources(STAGES[name].source), name] if name else []
