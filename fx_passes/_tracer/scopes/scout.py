"""The recorders of a flat graph. One of them watches for signs that the model needs more."""

import functools
import linecache
import traceback
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import NamedTuple, cast

from fx_passes._live.state import module_place
from fx_passes._runtime import targets
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import calling_frame, enter_model, is_users
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.rewriting.comprehensions import COPYING, HIDE_LOOPS
from fx_passes._tracer.rewriting.constructs import Construct, constructs_around
from fx_passes._tracer.rewriting.recompiling import nested
from fx_passes._tracer.values.protocol import Integers
from fx_passes._tracer.values.sequences import TracedSequence
from fx_passes._tracer.values.steps import READ, Role, Step
from fx_passes._tracer.values.strategy import RestartError, ScopePlan
from tensorlike._internal import Site

_ITERATING = ("GET_ITER", "FOR_ITER", "LIST_EXTEND", "UNPACK_EX")


class Caller(NamedTuple):
    code: CodeType
    namespace: dict[str, object]
    site: Site
    offset: int
    is_last: bool = True  # whether the model ends with it; not if a container of torch's goes on

    def returns_it(self) -> bool:
        """Whether the result of the call that it is in is its own."""
        use = bytecode.consumer(self.code, self.offset)
        return use is not None and use.name == "RETURN_VALUE"


def callers() -> list[Caller]:
    """The frames of the user's that are running in the model, innermost first."""
    frames: list[Caller] = []
    for frame, _ in traceback.walk_stack(calling_frame()):
        if frame.f_code is cast(FunctionType, enter_model).__code__:
            return frames
        is_own = is_users(frame.f_code.co_filename)
        if frames and (is_own or frame.f_code.co_name == "forward"):
            frames[-1] = frames[-1]._replace(is_last=False)
        if is_own:
            frames.append(Caller(frame.f_code, frame.f_globals, Site.of_frame(frame), frame.f_lasti))
    return []  # the model has returned, and these are the callers of `trace`


class Flat(Recorder):
    """Records the one path of the example."""

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        if self.draws and any(each in self.draws and _is_pythons(each) for each in self.numbers_behind(step)):
            self.refuse("a flat graph cannot choose its path by a draw", 'Trace without paths="flat".')
        return super().decide(step, outcome, integers)

    def numbers_behind(self, number: Step) -> Iterator[Step]:
        """The steps that Python has computed a number from. A tensor's operands are not among them."""
        seen, pending = {number}, [number]
        while pending:
            yield (step := pending.pop())
            sources = set(step.inputs()) if step.role is Role.LOOKUP and not _measures(step) else set()
            sources |= {self.carried_from[step]} if step in self.carried_from else set()
            pending += sources - seen
            seen |= sources


def _is_pythons(draw: Step) -> bool:
    return draw.target is targets.draw or (draw.receiver is not None and draw.receiver.op == READ)


def _measures(step: Step) -> bool:
    return step.target in ("dim", "numel") or step.args[1:] == ("shape",)


class Scout(Flat):
    """Records a flat graph, but ends the run as soon as a loop or a choice shows that none will do."""

    def want(self, construct: Construct, caller: Caller, counts_rounds: bool = False) -> bool:
        """Has later runs record a construct as a scope. False if that was known."""
        if construct.key in self.strategy.scopes:
            return False
        self.strategy.scopes[construct.key] = ScopePlan(counts_rounds=counts_rounds)
        self.rewriter.wants_constructs(caller.code, caller.namespace)
        return True

    def want_loops_here(self, has_sequence: bool = False) -> None:
        """Python is about to depend on a length, and may well do so in order to loop."""
        for caller in callers():
            # Many functions pin a size on one line, and call `tuple` on another.
            loops = [
                loop
                for loop in _for_loops_in(caller)
                if has_sequence
                or loop.named != COPYING
                or loop.site.line <= caller.site.line <= loop.last_line
            ]
            self._want_all(loops, caller)
            if not caller.returns_it():
                break

    def want_takers(self) -> None:
        """A generator is about to loop, and its caller may take the items with a `for`."""
        for caller in callers()[1:2]:
            self._want_all(_for_loops_in(caller), caller)

    def _want_all(self, loops: list[Construct], caller: Caller) -> None:
        if sum(self.want(loop, caller) for loop in loops):
            raise RestartError

    def turns_a_loop(self, condition: Step) -> bool:
        """Whether a value decides that a loop skips a round. A loop that it may end is wanted as a scope."""
        is_varying = condition.varies and not self.assumptions.is_of_ranks(condition)
        skips = False
        for caller in callers() if is_varying or self.is_moving(condition) else ():
            for loop in _loops_in(caller):
                if caller.site.line in loop.turns.ends and self.want(loop, caller, counts_rounds=True):
                    raise RestartError
                skips |= caller.site.line in loop.turns.skips
        return skips and not self.assumptions.is_size(condition)

    def is_two_sided(self, condition: Step, outcome: bool) -> bool:
        """Whether the examples take both sides of this test of a value, say for different layers."""
        if not condition.varies or self.assumptions.is_size(condition):
            return False
        frame, strategy, line = calling_frame(), self.strategy, self.log.site()[:2]
        is_new = line not in strategy.two_sided and is_users(frame.f_code.co_filename)
        if is_new and strategy.outcomes.setdefault((frame.f_code, frame.f_lasti), outcome) != outcome:
            strategy.two_sided.add(line)
        return line in strategy.two_sided

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        if self.turns_a_loop(step) or self.is_moving(step) or self.is_two_sided(step, outcome):
            raise RestartError
        return Recorder.decide(self, step, outcome, integers)

    def pin(self, step: Step, value: object) -> object:
        if step in self.options:
            raise RestartError
        return self.pin_as_it_is(step, value)

    def pin_as_it_is(self, step: Step, value: object) -> object:
        if self.is_varying_size(step, value):
            self.want_loops_here()
        if type(value) is int and (step.varies or self.is_moving(step)):
            self.varying_keys.add(value)
        return super().pin(step, value)

    def is_varying_size(self, step: Step, value: object) -> bool:
        assumptions = self.assumptions
        is_varying = step.varies and not assumptions.is_of_ranks(step)
        return is_varying and not assumptions.is_written_out(step, value)

    def varying_sequence(self, value: Sequence[object], step: Step) -> TracedSequence | None:
        if step.varies:
            self.want_loops_here(has_sequence=True)
        return None

    def is_moving(self, condition: Step) -> bool:
        """Whether calls take either side sooner or later, as they do for a draw or a counter."""
        if not (self.draws or self.rounds or self.strategy.assigned or self.strategy.written):
            return False
        for step in self.numbers_behind(condition):
            held = step.receiver
            if step in self.draws or step in self.rounds or self._is_changed(step):
                return True
            if held is not None and self._is_changed(held) and self._is_size_of_state(step, held):
                return True
        return self._is_from_state_alone(condition)

    def _is_size_of_state(self, step: Step, state: Step) -> bool:
        if step.args[1:] == ("shape",):
            return is_users(calling_frame().f_code.co_filename)
        return state.op == READ and state.place[:2] in self.strategy.held

    def _is_from_state_alone(self, condition: Step) -> bool:
        seen, pending, is_moving = {condition}, [condition], False
        while pending:
            step = pending.pop()
            step = self.carried_from.get(step, step)
            if step.op in ("placeholder", "call_module"):
                return False
            is_moving |= step in self.draws or self._is_changed(step)
            new = set() if _measures(step) or step in self.draws else set(step.inputs()) - seen
            seen |= new
            pending += new
        return is_moving

    def _is_changed(self, step: Step) -> bool:
        """Whether it reads something that a call of the model changes."""
        if step.op not in (READ, "get_attr"):
            return False
        place, strategy = step.place if step.op == READ else module_place(str(step.target)), self.strategy
        if place[:2] in strategy.held or place[:2] in strategy.written:
            return True
        parent = self.info.state.at(place._replace(steps=place.steps[:-1]))
        return bool(place.steps) and (id(parent), place.steps[-1][1]) in strategy.assigned


def _for_loops_in(caller: Caller) -> list[Construct]:
    opnames = (each.opname for code in nested(caller.code) for each in bytecode.instructions(code))
    may_loop = any(name in _ITERATING for name in opnames) or not HIDE_LOOPS.isdisjoint(caller.code.co_names)
    return [each for each in constructs_around(caller.site) if each.kind == "for"] if may_loop else []


def _loops_in(caller: Caller) -> list[Construct]:
    has_loop = _has_loop(caller.code, caller.site.file)
    return [each for each in constructs_around(caller.site) if each.is_loop] if has_loop else []


@functools.lru_cache(maxsize=1024)
def _has_loop(code: CodeType, file: str) -> bool:
    """Most functions have none, and need no parsing."""
    last = max((line or 0 for _, _, line in code.co_lines()), default=0)
    text = "".join(linecache.getlines(file)[code.co_firstlineno - 1 : last])
    return "while " in text or "for " in text
