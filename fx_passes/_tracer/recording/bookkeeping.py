"""What a recorded run knows of its values. Tensors stay real, and are matched to steps by identity."""

import abc
import contextlib
import dataclasses
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from fx_passes._live import facts
from fx_passes._live.state import module_place
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import calling_frame, is_ours
from fx_passes._sandbox.model import Flags, ModelInfo, joined
from fx_passes._sandbox.runs import Run
from fx_passes._sandbox.state import structures
from fx_passes._sandbox.state.randomness import Generators
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._sandbox.state.undo_log import CallEffects, UndoLog
from fx_passes._torch_private.execution import unobserved
from fx_passes._tracer.rewriting import traced_builtins
from fx_passes._tracer.rewriting.functions import Rewriter
from fx_passes._tracer.values.arrays import SharedArrays
from fx_passes._tracer.values.assumptions import Assumptions, describe
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.known import Known
from fx_passes._tracer.values.protocol import Integers
from fx_passes._tracer.values.scalars import Scalar
from fx_passes._tracer.values.steps import READ, Role, Step, StepLog
from fx_passes._tracer.values.strategy import Strategy
from fx_passes._tracer.values.structures import OutputBuilder
from fx_passes._tracer.values.traced import is_really, is_traced, python_number
from tensorlike._internal import Site

_Value = TypeVar("_Value")
Watching: TypeAlias = "Callable[[], contextlib.AbstractContextManager[object, bool | None]]"
Arguments = tuple[tuple[object, ...], dict[str, object]]


@dataclasses.dataclass(eq=False)
class Handle:
    """An object that is passed on as it is, such as the names that a `match` has bound."""

    value: object
    step: Step


class FollowsState(Protocol):
    """What the recorder tells whoever follows the Python values of its run."""

    def lent(self) -> "contextlib.AbstractContextManager[None, bool | None]":
        """Takes the stand-ins out of the model's containers."""
        raise NotImplementedError

    def renew(self) -> None:
        """Follows the containers again, since other code may have changed what they hold."""

    def saw(self, value: object) -> None:
        """The model gets this from an operation."""

    def wrote_attribute(self, holder: object, name: str) -> None:
        """The attribute has been set."""

    def passed_on(self, value: object) -> None:
        """The graph needs all of this object."""


class _Pause:
    """No generator, since it is entered for each operation."""

    def __init__(self, run: "Bookkeeper", on_read: Callable[[Tensor], None] | None) -> None:
        self._run = run
        self._was_paused: bool = run.paused
        self._effects = CallEffects(on_read)

    def __enter__(self) -> CallEffects:
        self._run.paused, self._run.undo_log.effects = True, self._effects
        return self._effects

    def __exit__(self, *error: object) -> None:
        self._run.paused, self._run.undo_log.effects = self._was_paused, CallEffects()


class Bookkeeper(Run, abc.ABC):
    """The base of the recorder: the steps of its values, and its decisions. See `RecorderProtocol`."""

    follows_state = True
    needs_real_bools = False
    follows_paths = False  # whether the graph may have branches and loops

    def __init__(
        self,
        info: ModelInfo,
        undo_log: UndoLog,
        flags: Flags,
        state: Snapshot,
        rewriter: Rewriter,
        strategy: Strategy,
    ) -> None:
        super().__init__(info, undo_log, flags)
        self.state = state
        self.log = StepLog()
        self.assumptions = Assumptions(self.log)
        self.paused = False  # inside a call that is recorded as a whole
        self.closed = False
        self.used_after_closing = False  # a later run came upon a stand-in that this one left in the model
        self.uses_constants = False
        self.strategy = strategy
        self.unused: dict[int, tuple[Callable[[], object], Site]] = {}
        self.item_dtypes: dict[Step, torch.dtype] = {}
        self.held: dict[int, object] = {}
        self.draws: set[Step] = set()
        self.options: dict[Step, Sequence[int]] = {}  # the integers that a draw may give
        self.rounds: set[Step] = set()  # the numbers that tell the rounds of a loop, or how it has ended
        self.varying_keys: set[int] = set()  # the integers that were pinned, though they differ between calls
        self.carried_from: dict[Step, Step] = {}  # for a value that has passed through a scope
        self.watching: Watching | None = None  # for a run that no plain run has gone before
        self.ranks: dict[Step, Step] = {}
        self.objects: dict[int, tuple[object, Step]] = {}
        self.flags_read: dict[str, bool] = {}
        self.rewriter = rewriter
        self._generators: Generators = undo_log.generators
        self._has_drawn = False
        self._tensors: dict[int, tuple[weakref.ref[Tensor], Step]] = {}
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}  # for an alias, itself and what it stands for
        self._thread: int = threading.get_ident()
        self.known = Known(self, info, state)
        self.follower: FollowsState | None = None
        self.arrays = SharedArrays()
        self.runs_users_code = False  # in a call that is recorded as a whole
        self._has_called = False

    def is_open(self) -> bool:
        """Whether stand-ins still record. After the run, and to another thread, they are plain numbers."""
        self.used_after_closing |= self.closed
        return not self.closed and threading.get_ident() == self._thread

    def site(self) -> Site:
        return self.log.site()

    def has_drawn_in_python(self) -> bool:
        """Whether the model has drawn from `random` or NumPy, other than in calls that the graph makes."""
        self._has_drawn = self._has_drawn or bool(self._generators.advanced())
        return self._has_drawn

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """For draws that the graph makes too."""
        self.has_drawn_in_python()
        yield
        self._generators = Generators()

    def varying_sequence(self, value: Sequence[object], step: Step) -> object:
        """The stand-in for a result whose length depends on the input; None to assume the length."""
        return None

    def may_be_empty(self) -> None:
        """What the model does next is of another kind if the latest loop has no rounds."""

    @abc.abstractmethod
    def call(
        self,
        op: str,
        target: object,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> tuple[object, Step, CallEffects]: ...

    @abc.abstractmethod
    def converted(self, kind: Callable[[Tensor], _Value], tensor: Tensor) -> _Value: ...

    def notify(self, event: Event, *about: object) -> None:
        """Does nothing; a subclass may listen."""

    # Decisions

    def pin(self, step: Step, value: object) -> object:
        assumptions = self.assumptions
        if self.rewriter.wants(calling_frame(), traced_builtins.CONVERTERS):
            return value  # this run will be repeated
        if bytecode.makes_an_index(calling_frame()):
            self.wants_twin_of(range)
        if step.op == READ:
            self.known.assume(step.place, facts.EQUALS, value)
            assumptions.known[step] = value
            return value
        if not step.is_typed:  # 3 equals 3.0
            self._assume_type(step, value)
        if step.varies and not assumptions.is_of_ranks(step) and not assumptions.is_written_out(step, value):
            assumptions.pins.setdefault(self.log.site(), f"{describe(step)} to {value!r}")
        assumptions.equal(step, value)
        return value

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        self.wants_twin_of(min, max)
        if integers is None:
            self.assumptions.decided(step, outcome)
        else:
            self.assumptions.compared(*integers, outcome)
        self.assumptions.known[step] = outcome
        return outcome

    def assume_class(self, value: object, may_be_subclass: bool = False) -> None:
        if isinstance(value, Tensor):
            if (place := self.known.place_of_tensor(self.original_of(value))) is None:
                self.assumptions.has_class(self.step_of(value), type(value))
            elif self.follows_state:
                self.known.assume(place, facts.CLASS, value)
        elif is_really(value, Scalar):
            if not value.is_typed and value.recorder is self:
                self._assume_type(value.step, value.value, may_be_subclass)
        elif (place := self.known.place_of(value)) is not None:
            self.known.assume(place, facts.CLASS, value)

    def _assume_type(self, step: Step, value: object, may_be_subclass: bool = False) -> None:
        if step.op == READ:
            base = next((base for base in (int, float) if may_be_subclass and isinstance(value, base)), None)
            self.known.assume(step.place, facts.INSTANCE if base else facts.CLASS, base or value)
        elif step.target == "item" and step in self.item_dtypes and (tensor := step.receiver) is not None:
            # Unlike a class, export can check a dtype.
            self.assumptions.metadata(tensor, "dtype", self.item_dtypes[step], False)
        else:
            self.assumptions.has_class(step, type(value))

    def class_was_read(self, number: object, frame: FrameType) -> None:
        while frame.f_back is not None and frame.f_code.co_name == "__instancecheck__":
            frame = frame.f_back
        if self.paused or self.closed or is_ours(frame.f_code.co_filename) or not self.is_open():
            return
        has_twin = self.rewriter.wants(frame, traced_builtins.of(isinstance))
        if bytecode.asks_for_class(frame) or (not has_twin and self.rewriter.may_call(frame, isinstance)):
            self.assume_class(number)

    def wrote_attribute(self, holder: object, name: str) -> None:
        if self.follower is not None:
            self.follower.wrote_attribute(holder, name)

    def wants_twin_of(self, *functions: object) -> None:
        self.rewriter.wants(calling_frame(), traced_builtins.of(*functions))

    def read_flag(self, module: nn.Module, actual: bool) -> bool:
        value = super().read_flag(module, actual)
        if self.inside_leaf is None and id(module) not in self.flags_written:
            self.assume_flag(module, value)
        return value

    def write_flag(self, module: nn.Module, value: bool) -> None:
        super().write_flag(module, value)
        path = self.info.paths.get(id(module))
        place = self.known.place_of(module) if path is None else module_place(path)
        if place is not None and self.inside_leaf is None:
            self.known.flags_set[place] = value

    def assume_flag(self, module: nn.Module, value: bool) -> None:
        path = self.info.paths.get(id(module))
        if path is None:
            if (place := self.known.place_of(module)) is not None:
                self.known.assume(place.attribute("training"), facts.IS, value)
            return
        self.notify(Event.TRAINING_FLAG)
        if path in self.flags_read and not self.paused:
            return
        self.flags_read[path] = value
        if self.paused and not self.info.is_leaf(module):  # this code will run on the original module
            flag = self.log.lookup(getattr, self.constant(module), "training")
            flag.name = f"the original {path or 'model'}, which this call uses, has training"
            self.assumptions.equal(flag, value)
        else:
            flag = self.log.add("get_attr", joined(path, "training"))
            self.assumptions.require(flag if value else self.log.lookup(operator.not_, flag))

    # Tensors and their steps

    def bind(self, tensor: Tensor, step: Step) -> None:
        self._tensors[id(tensor)] = (weakref.ref(tensor), step)

    def bound_step(self, tensor: Tensor) -> Step | None:
        reference, step = self._tensors.get(id(tensor), (None, None))
        return step if reference is not None and reference() is tensor else None

    def live_tensors(self) -> list[tuple[Step, Tensor]]:
        pairs = [(step, reference()) for reference, step in self._tensors.values()]
        return [(step, tensor) for step, tensor in pairs if tensor is not None]

    def step_of(self, tensor: Tensor) -> Step:
        step = self.bound_step(tensor)
        if step is None:
            step = self.known.step_of_tensor(tensor) or self.constant(tensor)
            self.bind(tensor, step)
        return step

    def is_fixed_parameter(self, tensor: Tensor) -> bool:
        """Whether a tensor is a parameter of the model. If so, this assumes its shape for Python to use."""
        place = self.known.place_of_tensor(tensor) if isinstance(tensor, nn.Parameter) else None
        if place is not None:
            self.known.assume(place, facts.SHAPE, tensor)
        return place is not None

    def alias_of(self, tensor: Tensor) -> Tensor:
        with self.pause(), unobserved():
            alias = structures.alias_of(tensor)
        self._originals[id(alias)] = alias, self.original_of(tensor)
        return alias

    def original_of(self, tensor: Tensor) -> Tensor:
        return self._originals[id(tensor)][1] if id(tensor) in self._originals else tensor

    def whole(self, value: Any) -> Step | None:
        if self.follower is not None:
            self.follower.passed_on(value)
        if hasattr(type(value), "__array_interface__"):
            self.arrays.lend(value)
            return self.known.step_of_array(value)
        place = None if callable(value) else self.known.place_of(value)
        if place is not None:
            self.known.whole.add(place)
        return None if place is None else self.known.read(place)

    def is_models(self, value: object) -> bool:
        return id(value) in self.state.seen

    def is_state(self, tensor_id: int) -> bool:
        return self.known.is_state(tensor_id)

    def constant(self, value: object, key: object = None) -> Step:
        self.uses_constants |= not isinstance(value, type) and key is None
        return self.log.add("get_attr", self.info.constants.name_of(value, key), role=Role.LOOKUP)

    def split(self, value: object) -> tuple[Any, object]:
        kind = type(value)
        if kind in structures.LITERALS:
            return value, value
        if is_really(value, Tensor):
            return value, self.step_of(value)
        if type(value) is Handle:
            return value.value, value.step
        if is_traced(value):
            return value.value, value.argument()
        if type(value) is tuple or type(value) is list or type(value) is torch.Size:
            real, arguments = self._split_each(value)
            unchanged = all(map(operator.is_, real, value))
            return value if unchanged else type(value)(real), arguments if kind is list else tuple(arguments)
        if type(value) is slice:
            real, arguments = self._split_each((value.start, value.stop, value.step))
            return slice(*real), slice(*arguments)
        if type(value) is dict and all(type(key) in (str, int) for key in value):
            real, arguments = self._split_each(value.values())
            unchanged = all(map(operator.is_, real, value.values()))
            return value if unchanged else dict(zip(value, real, strict=True)), dict(
                zip(value, arguments, strict=True)
            )
        if (number := python_number(value)) is not value and kind.__name__ != "ndarray":
            return value, number
        return value, OutputBuilder(self).build(value)

    def _split_each(self, values: Iterable[object]) -> tuple[list[Any], list[object]]:
        reals, arguments = [], []
        for value in values:
            real, argument = (value, value) if type(value) in structures.LITERALS else self.split(value)
            reals.append(real)
            arguments.append(argument)
        return reals, arguments

    def split_call(self, args: Iterable[object], kwargs: dict[str, object]) -> tuple[Arguments, Arguments]:
        """The arguments of a call as real code needs them, and as those of a step."""
        real, arguments = self._split_each(args)
        if not kwargs:
            return (tuple(real), {}), (tuple(arguments), {})
        named, keywords = self._split_each(kwargs.values())
        return (
            (tuple(real), dict(zip(kwargs, named, strict=True))),
            (tuple(arguments), dict(zip(kwargs, keywords, strict=True))),
        )

    def pause(self, on_read: Callable[[Tensor], None] | None = None) -> "_Pause":
        """Runs code for its result, without recording its insides."""
        return _Pause(self, on_read)

    def adopt_tensor(self, tensor: Tensor, step: Step, effects: CallEffects | None) -> Tensor:
        if effects is None:
            if self.bound_step(tensor) is None:
                self.bind(tensor, step)
            return tensor
        is_old = self.bound_step(tensor) is not None or self.is_models(tensor)
        if is_old and id(tensor) not in effects.written:
            if self.strategy.keeps_identity:
                self.assumptions.require(self.log.lookup(operator.is_, step, self.step_of(tensor)))
                return tensor
            # Such as `x.float()`: the same object for this example, but for other inputs another.
            tensor = self.alias_of(tensor)
        self.bind(tensor, step)
        if self.follower is not None:
            self.follower.saw(tensor)
        return tensor
