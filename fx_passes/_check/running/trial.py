"""Makes one call from a plan."""

import ast
import asyncio
import inspect
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fx_passes._check.functions import RESULT
from fx_passes._check.inputs.arguments import Builder
from fx_passes._check.inputs.choices import CannotBuild, Choices, Plan, Primes
from fx_passes._check.inputs.models import KeptModels
from fx_passes._check.inputs.signatures import fields_of
from fx_passes._check.running.broadcasts import Square
from fx_passes._check.running.failures import Failure, failure_of, statement_at
from fx_passes._check.running.reshapes import Scramble
from fx_passes._check.running.watcher import Breach, Step, Watcher
from fx_passes._check.targets import Target
from fx_passes._sandbox.state.structures import tensors_in
from fx_passes._torch_private.execution import without_compiling
from tensorlike import GuardError, SpecError
from tensorlike._internal import Bindings, Origin, ParsedPattern, Site

_GRADIENTS = ("on", "off", "on for the inputs")
_WORK_OF_A_CALL: int = 2**18  # elements, which take about as long as all the rest of a small call
_PAST_CONSTRUCTORS: int = 10**6  # more progress than any constructor makes
_ITEMS = 8  # how many to take from a generator


class Run(NamedTuple):
    """What one call chose, and what came of it."""

    plan: Plan
    choices: Choices
    failure: Failure | None
    progress: int  # how many different lines and operations it got through
    entered: bool  # whether the checked function started
    lines: frozenset[object]
    ranks: dict[Step, int]
    squares: list[Square]
    scrambles: Mapping[Site, Scramble]
    made_empty: bool
    operands: "tuple[str, Any] | None"
    bound: Mapping[str, object]  # the sizes that the annotations bound, those of the result included
    return_site: Site

    def is_further_than(self, other: "Run") -> bool:
        return self.failure is None or (
            self.failure.nature != "environment" and self.progress > other.progress
        )


class Trials:
    """Runs the calls of one target, each once. `before_call` restarts the clock for a call that hangs."""

    def __init__(self, target: Target, before_call: Callable[[], None]) -> None:
        self.target = target
        self.cost = 0  # the number of calls, where a large one counts as many; unlike time, it never varies
        self._before_call = before_call
        self._primes = Primes([*target.stated_sizes, *target.literals])
        self._runs: dict[object, Run] = {}
        self._kept = KeptModels()

    def run(self, plan: Plan) -> Run:
        if plan.key not in self._runs:
            self._before_call()
            run = self._run(plan)
            if run.failure is not None and not self._runs and run.failure.nature != "environment":
                run = self._run(plan)  # what only a first call runs, such as an import, is no progress
            self._runs[plan.key] = run

        return self._runs[plan.key]

    def _run(self, plan: Plan) -> Run:
        choices, watcher = Choices(plan, self._primes), Watcher(self.target.function, self.target.home)
        failure, dtype = None, torch.get_default_dtype()
        _seed()
        try:
            with torch.enable_grad(), without_compiling(), watcher.tracing():
                self._call(choices, watcher)
        except Breach as breach:
            failure = breach.failure
        except BaseException as error:  # noqa: BLE001  # `sys.exit` too costs only this call
            failure = failure_of(error, watcher.entry, self.target.home)
        torch.set_default_dtype(dtype)
        self.cost += 1 + (watcher.work + choices.work) // _WORK_OF_A_CALL
        return Run(
            plan,
            choices,
            failure,
            _progress(watcher, failure),
            watcher.entry is not None,
            frozenset(watcher.lines),
            watcher.ranks,
            [*watcher.broadcasts.squares.values()],
            watcher.reshapes.scrambles,
            watcher.made_empty,
            watcher.operands if failure is not None and failure.kind == "operation" else None,
            {} if watcher.bindings is None else watcher.bindings.real_sizes(),
            watcher.return_site,
        )

    def _call(self, choices: Choices, watcher: Watcher) -> None:
        target = self.target
        builder, fields = Builder(target, choices, self._kept), fields_of(target.function.plain)
        given = self._example(builder, choices)
        holder, first = (
            target.holder,
            fields[:1] if target.cls and not isinstance(target.member, staticmethod) else (),
        )
        if target.needs_instance and target.cls is not None:
            holder = (
                given.pop("self") if "self" in given else builder.instance(target.cls, target.cls.__name__)
            )
        choices.tensors_of_self = set(choices.shapes)
        choices.in_constructor = target.attribute == "__init__"
        call = builder.arguments(fields, "", {**given, **{each.name: holder for each in first}})
        args = call.args[len(first) :]
        choices.doubt_batches_of_records()
        gradients = choices.pick("gradients", _GRADIENTS, "values")
        for tensor in tensors_in(call) if gradients == 2 else ():
            tensor.requires_grad_(tensor.is_floating_point())
        watcher.spare_sizes = choices.values()
        watcher.lines.clear()  # those of constructors, which a model that was kept does not run again
        with torch.set_grad_enabled(gradients != 1), watcher:
            is_call = target.attribute == "__init__" or (
                target.attribute == "forward" and isinstance(holder, nn.Module)
            )
            result: Any = holder if is_call else getattr(holder, target.attribute)
            if watcher.entry is None:  # a property has run by now
                result = result(*args, **call.kwargs)
            self._finish(result, watcher)
        if watcher.entry is None:
            raise CannotBuild("calling it does not run its body", "Mark it `# tensorlike: skip`.")

    def _example(self, builder: Builder, choices: Choices) -> dict[str, object]:
        """The arguments that the user gives. The sizes of their tensors hold for the others too."""
        example, function = self.target.example, self.target.function
        if example is None:
            return {}
        choices.in_constructor = True
        call = builder.arguments(fields_of(example), "", {})
        choices.in_constructor = False
        given, names = example(*call.args, **call.kwargs), [each.name for each in fields_of(function.plain)]
        if not isinstance(given, Mapping) or not given.keys() <= {*names}:
            raise CannotBuild(
                f"its example must return a dict with keys among {', '.join(names)}", "Correct the example."
            )
        for name, value in given.items():
            builder.adopt(value)
            if type(value) is int:
                choices.size(name, "example", value)
            bindings = Bindings({})
            try:
                bindings.enforce(value, function.patterns.get(name, "[...]"), Origin())
            except (GuardError, SpecError):  # the call will tell
                continue
            choices.fix(bindings.real_sizes())
        return dict(given)

    def _finish(self, result: object, watcher: Watcher) -> None:
        """Runs a coroutine or a generator, whose body has not started yet."""
        function = self.target.function
        pattern = function.patterns.get(RESULT)
        if inspect.iscoroutine(result):
            items: Iterator[object] = iter([asyncio.run(result)])
        elif inspect.isgenerator(result):
            items = itertools.islice(result, _ITEMS)
            is_stream = pattern is not None and ParsedPattern(pattern).form == "open"
            pattern = pattern[1] if pattern is not None and is_stream else None
        else:
            watcher.broadcasts.vouch_for(
                tensors_in(result) if watcher.broadcasts.squares else (), is_annotated=False
            )
            return
        for item in items:
            bindings, frame = watcher.bindings, watcher.entry
            if bindings is not None and frame is not None:
                watcher.leave(function, bindings.fork(), item, pattern, frame)


def _seed() -> None:
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        numpy_random.seed(0)


def _progress(watcher: Watcher, failure: Failure | None) -> int:
    """The lines of a long `raise` are no progress."""
    statement = (
        statement_at(failure.site.file, failure.site.line)[0]
        if failure and failure.nature == "rejected"
        else None
    )
    inside = (
        range(statement.lineno + (not isinstance(statement, ast.Raise)), (statement.end_lineno or 0) + 1)
        if statement and not hasattr(statement, "body")
        else ()
    )
    return (
        sum(line not in inside for _, line in watcher.lines)
        + len(watcher.ranks)
        + _PAST_CONSTRUCTORS * (watcher.spare_sizes is not None)
    )
