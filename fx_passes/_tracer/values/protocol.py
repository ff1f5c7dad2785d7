"""What stand-ins and structures ask of the recorder, which in turn hands them out."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol, TypeVar

from torch import Tensor

from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.values.assumptions import Assumptions, Comparison
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.steps import Step, StepLog
from fx_passes._tracer.values.strategy import Strategy
from tensorlike._internal import Site

_Value = TypeVar("_Value")
Integers = tuple[Comparison, Step, object]  # a comparison of two integers: how, and which


class RecorderProtocol(Protocol):
    """The recorder, as the values that it hands out see it."""

    log: StepLog
    assumptions: Assumptions
    strategy: Strategy
    paused: bool
    follows_paths: bool
    needs_real_bools: bool
    # By id, how to pin the stand-ins that we have not seen used: C code may have looked at them.
    unused: dict[int, tuple[Callable[[], object], Site]]
    held: dict[int, object]  # by the id of an object that the graph holds and changes: its stand-in
    ranks: dict[Step, Step]  # for the step of a shape, that of its length
    objects: dict[int, tuple[object, Step]]  # by id: context managers, and the handles of hooks

    def is_open(self) -> bool:
        """False once the run is over. A stand-in that outlives it is a plain number."""
        raise NotImplementedError

    def pause(self) -> "AbstractContextManager[CallEffects, bool | None]":
        """Runs code without recording it."""
        raise NotImplementedError

    def pin(self, step: Step, value: Any) -> Any:
        """Python needs this number as a plain one. A forced run may give it another."""

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        """Python asks for the truth of this condition. A forced run may give it the opposite."""
        raise NotImplementedError

    def varying_sequence(self, value: Sequence[object], step: Step) -> object:
        """The stand-in for a result whose length depends on the input; None to assume the length."""

    def may_be_empty(self) -> None:
        """What the model does next is of another kind if the latest loop has no rounds."""

    def assume_class(self, value: object, may_be_subclass: bool = False) -> None:
        """Python asks for the class of a tensor, a module or a number."""

    def class_was_read(self, number: object, frame: FrameType) -> None:
        """Something in this frame has read `__class__` of a number that may be an int or a float."""

    def wrote_attribute(self, holder: object, name: str) -> None:
        """The model has set it in a way that no hook sees."""

    def wants_twin_of(self, *functions: object) -> None:
        """Asks for another run, in which the calling line has twins of these, if it calls them."""

    def notify(self, event: Event, *about: object) -> None:
        """Python has done something with a traced value that leaves no step."""

    def refuse(self, problem: str, remedy: str) -> None:
        """The trace will fail, once the run is over."""

    def split(self, value: object) -> tuple[Any, object]:
        """A value as real code needs it, and as the argument of a step."""
        raise NotImplementedError

    def call(
        self,
        op: str,
        target: object,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> tuple[object, Step, CallEffects]:
        """Runs and records one call."""
        raise NotImplementedError

    def converted(self, kind: Callable[[Tensor], _Value], tensor: Tensor) -> _Value:
        """The stand-in for `int(tensor)` and the like."""
        raise NotImplementedError

    def constant(self, value: object, key: object = None) -> Step:
        """Reads an object that the traced module holds. Equal keys mean the same object."""
        raise NotImplementedError

    def is_models(self, value: object) -> bool:
        """Whether the model held this object before the run."""
        raise NotImplementedError

    def whole(self, value: object) -> Step | None:
        """The run passes on an object as it is. If it is one of the model's, this gives the step for it."""
        raise NotImplementedError

    def step_of(self, tensor: Tensor) -> Step:
        raise NotImplementedError

    def bound_step(self, tensor: Tensor) -> Step | None:
        """The step of a tensor that the run has made or used already."""
        raise NotImplementedError

    def alias_of(self, tensor: Tensor) -> Tensor:
        """Another object for the same tensor, so that it can have a step of its own."""
        raise NotImplementedError

    def original_of(self, tensor: Tensor) -> Tensor:
        """The tensor that an alias stands for; any other is its own original."""
        raise NotImplementedError

    def adopt_tensor(self, tensor: Tensor, step: Step, effects: CallEffects | None) -> Tensor:
        """What the model gets for the result of a call or, without effects, for an input."""
        raise NotImplementedError
