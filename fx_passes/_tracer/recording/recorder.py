"""A run that writes down the calls which the model makes."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fx_passes._live import facts
from fx_passes._live.nodes import current_values, store
from fx_passes._live.state import module_place
from fx_passes._sandbox.code.diagnostics import CAUGHT_EXCEPTION
from fx_passes._sandbox.state import structures
from fx_passes._sandbox.state.entries import Change
from fx_passes._sandbox.state.objects import modules_in
from fx_passes._sandbox.state.randomness import Generators
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._torch_private.modules import (
    GLOBAL_HOOKS,
    forward_hook_tables,
    has_backward_hooks,
    is_torchs_own,
)
from fx_passes._tracer.recording.bookkeeping import Bookkeeper, Handle
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.structures import InputUnpacker
from tensorlike import SpecError
from tensorlike._internal import NodeTarget, before_layer

_Value = TypeVar("_Value")


class Recorder(Bookkeeper):
    """A run that writes down the calls which the model makes, as steps."""

    _has_assumed_global_hooks = False

    def call(
        self,
        op: str,
        target: object,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        runs_user_code: bool = False,
        hooked: bool = False,
    ) -> tuple[object, Step, CallEffects]:
        """Runs and records one call. The user's code may do anything, and hooks may change the state."""
        first_new = len(self.log.steps)
        (args, kwargs), (arguments, keywords) = self.split_call(args, kwargs)
        watch = self._refuse_hidden_inputs((arguments, keywords), first_new) if runs_user_code else None
        if runs_user_code:
            self.has_drawn_in_python()
        changes: list[Change] = []
        try:
            if runs_user_code or hooked:
                self.known.before_others()
                with self.pause(watch) as effects, self._as_written(changes):
                    result = function(*args, **kwargs)
            else:
                with self.pause() as effects:
                    result = function(*args, **kwargs)
        except Exception as error:
            self.refuse(
                f"the model catches {type(error).__name__} ({str(error).partition(chr(10))[0]}), "
                "and a graph cannot choose its path by an exception",
                kind=CAUGHT_EXCEPTION,
            )
            raise
        if runs_user_code:
            self._generators, self.known.has_others = Generators(), True
        if effects.memory and self.arrays.is_visible(effects.memory):
            self.refuse("this writes to a NumPy array, and so values leave torch")
        has_effect = runs_user_code or op == "call_module" or effects.written or effects.drew
        step = self.log.add(op, target, arguments, keywords, Role.EFFECT if has_effect else Role.OPERATION)
        step.varies |= effects.drew
        if (
            effects.drew
            and op != "call_module"
            and not any(s.varies and s.role is not Role.LOOKUP for s in step.inputs())
        ):
            self.draws.add(step)
        self.log.epoch += effects.reshaped
        if (runs_user_code or hooked) and (follower := self.follower) is not None:
            self.known.after_others(step, changes)
            follower.renew()
        return result, step, effects

    def operation(
        self, target: object, function: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Runs `function`, and records it as a call of `target`, or of the method that `target` names."""
        op = "call_method" if isinstance(target, str) else "call_function"
        return self.adopt(*self.call(op, target, function, args, kwargs))

    def unrecorded(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Runs `function` on the real values of its arguments, and leaves no step."""
        args, kwargs = self.split_call(args, kwargs)[0]
        with self.pause():
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _as_written(self, changes: list[Change]) -> Iterator[None]:
        """Adds to `changes` what the code inside does to the model's state."""
        authors, moment = self.known.authors, len(self.log.steps)
        with contextlib.nullcontext() if self.follower is None else self.follower.lent():
            authors.end(False, moment)
            self.runs_users_code = True
            try:
                yield
            finally:
                self.runs_users_code = False
                changes += authors.end(True, moment)

    def _refuse_hidden_inputs(
        self, arguments: tuple[object, ...], first_new: int
    ) -> Callable[[Tensor], None]:
        holder = Step("", None, arguments, {}, Role.LOOKUP, self.log.site())
        given: set[Step] = {step for user in (holder, *self.log.steps[first_new:]) for step in user.inputs()}

        def on_read(tensor: Tensor) -> None:
            step = self.bound_step(tensor)
            if (
                step is not None
                and step not in given
                and not (self.is_models(tensor) or self.is_state(id(tensor)))
            ):
                self.refuse(
                    f"this call uses {describe(step)}, which reaches it through an attribute or a closure",
                    "Pass the tensor as an argument.",
                )

        return on_read

    def adopt(self, value: object, step: Step, effects: CallEffects, fixed_length: bool = True) -> object:
        """What the model gets as the result of a torch operation."""
        if isinstance(value, Tensor):
            return self.adopt_tensor(value, step, effects)
        if type(value) is torch.Size:
            return TracedShape(self, value, step)
        if isinstance(value, (tuple, list)):
            if not fixed_length:
                self.assumptions.equal(self.log.lookup(len, step), len(value))
            parts = []
            for index, part in enumerate(value):
                item = self.log.item(step, index)
                item.is_typed = step.is_typed
                if part is None and step.op != "call_module":  # such as the gradient of an unused input
                    self.assumptions.equal(item, None)
                parts.append(self.adopt(part, item, effects, fixed_length))
            return value if all(map(operator.is_, parts, value)) else structures.tuple_like(value, parts)
        if value is None or value is NotImplemented:
            return value
        if type(value) in structures.LITERALS or facts.is_number(value):
            return stand_in(self, value, step)
        if isinstance(value, RemovableHandle):
            self.objects[id(value)] = (value, step)
            return value
        self.refuse(f"{describe(step)} gives a {type(value).__name__}, and so a value leaves torch")
        return value

    def converted(self, kind: Callable[[Tensor], _Value], tensor: Tensor) -> _Value:
        """The stand-in for `int(tensor)` and the like."""
        return kind(tensor) if self.paused else cast(_Value, self.operation(kind, kind, tensor))

    def call_module(
        self,
        module: nn.Module,
        call: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if self.paused:
            return super().call_module(module, call, args, kwargs)
        path, outer = self.info.paths.get(id(module)), self.log.modules
        if path is None:
            if is_torchs_own(module):
                self.notify(Event.LAYER_OUTSIDE_MODEL)
        elif path:
            self.log.modules = (*outer, (path, type(module)))
        try:
            if path and self.is_intact_leaf(module):
                return self._record_leaf(path, module, call, args, kwargs)
            if id(module) in self.info.user_leaves:
                self.refuse(
                    f"the model changes the leaf {path} before calling it, which a graph cannot do",
                    "Pass what changes as an argument, or leave it out of leaves=.",
                )
            elif has_backward_hooks(module):
                self.refuse(
                    f"{path or 'the model'} has a backward hook", "Register the hook on the traced module."
                )
            self._assume_hooks(module, is_outermost=module is self.info.call and not self._has_called)
            return call(*args, **kwargs)
        finally:
            self.log.modules = outer

    def _assume_hooks(self, module: nn.Module, is_outermost: bool) -> None:
        """The graph holds the steps of this module, and so runs no hook that it gains."""
        known, self._has_called = self.known, True
        if not self.follows_state or (is_outermost and self.info.shares_hooks):
            return
        if (place := known.place_of(module)) is not None:
            known.assume(place, facts.CLASS, module)
            known.assume(place, facts.HOOKS, module)
        is_due, self._has_assumed_global_hooks = known.after or not self._has_assumed_global_hooks, True
        for name, table in GLOBAL_HOOKS.items() if is_due else ():
            known.assume(
                known.outside(table, f"the global{name.replace('_', ' ')}"), facts.GLOBAL_HOOKS, table
            )

    def _record_leaf(
        self,
        path: str,
        leaf: nn.Module,
        call: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        try:
            before_layer(leaf, args, kwargs)
        except SpecError as refusal:
            self.refuse(*str(refusal).splitlines())
        is_users = id(leaf) in self.info.user_leaves
        may_rebind = is_users or any(map(structures.has_hooks, modules_in(leaf)))
        if may_rebind:  # read them now, since afterwards their names may mean other tensors
            for _, tensor in self.info.places_of_tensors(modules_in(leaf)):
                self.step_of(tensor)

        def run(*args: object, **kwargs: object) -> object:
            return self.call_leaf(leaf, call, args, kwargs)

        result, step, effects = self.call("call_module", path, run, args, kwargs, is_users, may_rebind)
        if may_rebind:
            tables = [table for each in modules_in(leaf) for table in forward_hook_tables(each)]
            self.known.has_others |= any(map(facts.users_hooks, tables))
            self.known.note_slots(self.info.places_of_tensors(modules_in(leaf)))
        if is_users:
            self.known.called.add(module_place(path))
        if may_rebind and not isinstance(result, Tensor):
            structures.require_small(result, f"the result of {path}")
            return InputUnpacker(self, effects).adopt(result, step)
        return self.adopt(result, step, effects)

    # What `tensorlike` asks of a tracer

    @property
    def module_path(self) -> str:
        return self.log.modules[-1][0] if self.log.modules else ""

    def record(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        run = super().record
        if self.paused:
            return run(target, args, kwargs)
        result, step, effects = self.call(
            "call_function", target, lambda *a, **k: run(target, a, k), args, kwargs, hooked=target is store
        )
        if target is current_values and isinstance(result, dict):  # of a module that was traced earlier
            items = {name: self.log.item(step, name) for name in result}
            for item in items.values():
                item.is_typed = False
            return {
                name: self.adopt(value, items[name], effects)
                if isinstance(value, Tensor) or facts.is_number(value)
                else Handle(value, items[name])
                for name, value in result.items()
            }
        if not NodeTarget.of(target).is_guard and target is not store:
            return self.adopt(result, step, effects)
        step.role = Role.GUARD
        return None if result is None else Handle(result, step)
