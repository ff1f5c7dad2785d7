"""A recorded run that assumes nothing, and notes on its log each thing that may trouble the stock tracer."""

import ast
import contextlib
import traceback
from collections.abc import Callable, Hashable
from types import CodeType, FrameType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fx_passes._sandbox.code import bytecode, source
from fx_passes._sandbox.code.diagnostics import AS_LEAF, LEAVES_TORCH
from fx_passes._sandbox.code.interrupts import TraceFunction, following
from fx_passes._sandbox.code.sites import calling_frame, current_site, is_tensor_iteration, is_users, relays
from fx_passes._sandbox.state.objects import is_traced
from fx_passes._sandbox.state.structures import LITERALS, base_of
from fx_passes._sandbox.state.undo_log import CallEffects, address_of
from fx_passes._torch_private.execution import unobserved
from fx_passes._torch_private.graphs import stock_wrapped_functions
from fx_passes._tracer.recording import operations
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.rewriting import traced_builtins
from fx_passes._tracer.values.assumptions import Assumptions
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import Integers
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.traced import Traced
from tensorlike._internal import Site

NOTE = "note"  # the `op` of a note; its target is the kind of fault

_KINDS: dict[Event, str] = {
    Event.LENGTH: "len",
    Event.ITERATION: "iteration",
    Event.SIZE_AS_INT: "size as int",
    Event.SIZE_AS_KEY: "size as key",
    Event.SIZES_ONE_BY_ONE: "factory",
    Event.TRAINING_FLAG: "training flag",
    Event.LAYER_OUTSIDE_MODEL: "module built in forward",
    Event.REGION: "grad or autocast region",
    Event.VMAP: "vmap",
    Event.AUTOGRAD_FUNCTION: "autograd.Function",
}
_TEXT_AND_HASH: list[CodeType] = [cast(FunctionType, f).__code__ for f in (Traced._shown, Traced.__hash__)]
_A_PROXY = Proxy(Graph().placeholder("value"), GraphAppendingTracer(Graph()))
_UNREADABLE = object()


class _NoAssumptions(Assumptions):
    """What one line settles must stay open for the next, since every line is to be listed."""

    def equal(self, step: Step, value: object) -> None:
        pass

    def require(self, condition: Step, expected: str | None = None) -> None:
        pass

    def has_type(self, step: Step, kind: str) -> None:
        pass

    def metadata(self, tensor: Step, name: str, value: object, withdrawable: bool) -> Callable[[], bool]:
        self.log.add(NOTE, "metadata", (self.log.lookup(getattr, tensor, name), name))
        return lambda: False


class DoctorRecorder(Recorder):
    follows_state = False  # to the stock tracer, the model's Python values are constants

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.assumptions = _NoAssumptions(self.log)
        self._wrapped: set[object] = {getattr(each, "__code__", None) for each in stock_wrapped_functions()}
        self._has_left_torch = False
        self.tensors: dict[Step, Tensor] = {}
        self.effects: dict[Step, CallEffects] = {}
        self._structures: dict[int, tuple[object, Step]] = {}  # each is a single Proxy to the stock tracer
        self._literals: dict[str, tuple[object, Step]] = {}  # the inputs that are None, flags or text
        self._starred: dict[str, Step] = {}  # the call makes `*args` and `**kwargs` anew

    def execute(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        with following(self._follow):
            return super().execute(function, args, kwargs)

    def notify(self, event: Event, *about: object) -> None:
        if event is not Event.INPUT:
            self._note(_KINDS[event], *about)
        elif isinstance(step := about[1], Step):
            self._take_input(about[0], step)

    def _note(self, kind: str, *about: object) -> None:
        frame = calling_frame()
        if (self.paused and about) or self._is_wrapped() or _is_harmless(kind, frame):
            return
        note = self.log.add(NOTE, kind, about)
        if frame.f_code.co_filename not in (note.site.file, torch.__file__):
            note.name = frame.f_globals.get("__name__")  # the library that the line has called

    def refuse(self, problem: str, remedy: str = AS_LEAF, kind: str = LEAVES_TORCH) -> None:
        if not self._is_wrapped():
            super().refuse(problem, remedy, kind)
        self._has_left_torch |= kind == LEAVES_TORCH

    def constant(self, value: object, key: Hashable = None) -> Step:
        """A value that has left torch and comes back counts as an input, as it will be once that is cured."""
        comes_back = self._has_left_torch and key is not None
        return self.log.add("placeholder", "") if comes_back else super().constant(value, key)

    def _is_wrapped(self) -> bool:
        """Whether a function is running that `torch.fx.wrap` hides from the stock tracer."""
        return bool(self._wrapped) and any(
            frame.f_code in self._wrapped for frame, _ in traceback.walk_stack(None)
        )

    def pin(self, step: Step, value: object) -> object:
        # The traced builtins know which of them the stock tracer wraps.
        self.rewriter.wants(calling_frame(), traced_builtins.CONVERTERS)
        self.decide(step, True, None, "size as int")
        return value

    def decide(
        self, step: Step, outcome: bool, integers: Integers | None, kind: str = "size decision"
    ) -> bool:
        if _is_asked_by_model():
            self._note(kind if self.assumptions.is_size(step) else "value decision", step)
        return outcome

    def is_fixed_parameter(self, tensor: Tensor) -> bool:
        return False

    def bind(self, tensor: Tensor, step: Step) -> None:
        super().bind(tensor, step)
        self.tensors[step] = tensor

    def _take_input(self, value: object, step: Step) -> None:
        name = str(step.target) if step.op == "placeholder" else ""
        if name.startswith("*"):
            self._starred[name.lstrip("*")] = step
        elif base_of(value) is not None:
            self._structures[id(value)] = (value, step)
        elif type(value) in LITERALS and name:
            self._literals[name] = (value, step)

    def adopt(self, value: object, step: Step, effects: CallEffects, fixed_length: bool = True) -> object:
        if not self._is_wrapped():
            self.effects.setdefault(step, effects)
        result = super().adopt(value, step, effects, fixed_length)
        frame = calling_frame()
        if isinstance(result, Tensor) and effects.written and step.op != "call_module":
            consumer = bytecode.consumer(frame.f_code, frame.f_lasti)
            if bytecode.running(frame).startswith(("BINARY_OP", "INPLACE_")):
                names = sum(local is value for local in frame.f_locals.values())
                self._note("in-place operator", step, names > 1)
            elif consumer is not None and consumer.name == "POP_TOP":
                self._note("unused in-place result", step)
        elif isinstance(result, (tuple, list)):
            self._structures[id(result)] = (result, step)
            name = getattr(step.target, "__name__", step.target)
            for use in source.uses_at(Site.of_frame(frame)):
                if use.how == "iterates" and source.name_of(use.expression) == name:
                    self._note("iteration", step)
        return result

    def shares_memory(self, one: Step, other: Step) -> bool:
        addresses = [address_of(self.tensors[step]) for step in (one, other) if step in self.tensors]
        return len(addresses) == 2 and addresses[0] == addresses[1] != 0

    def _follow(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        """Reads each line before it runs, as Python asks nobody to answer `x is None` or to walk a dict."""
        file = frame.f_code.co_filename
        if self.paused or (event == "call" and not is_users(file) and not _is_all_torchs(frame)):
            return None
        if event == "line":
            with self.log.at(site := Site.of_frame(frame)):
                for use in source.uses_at(site):
                    self._judge(use, frame)
        return self._follow

    def _judge(self, use: source.ExpressionUse, frame: FrameType) -> None:
        expression = use.expression
        if use.how == "asks type" and isinstance(expression, ast.Call):
            self._judge_type(expression, use.raises, frame)
            return
        value = self._read(expression, frame)
        step = self._step_of_input(expression, value, frame)
        if use.how == "asks identity":
            if step is None and isinstance(value, torch.dtype):
                step = self._step_of_root(expression, frame)
            if step is not None and base_of(value) is None:
                self._note("None test" if value is None else "identity test", step)
        elif step is not None and use.how in ("tests", "iterates"):
            self._note("flag" if use.how == "tests" else "iteration", step)

    def _judge_type(self, call: ast.Call, raises: bool, frame: FrameType) -> None:
        value, second = self._read(call.args[0], frame), self._read(call.args[-1], frame)
        asks: dict[str, Callable[..., object]] = {
            "isinstance": isinstance,
            "hasattr": hasattr,
            "is_tensor": lambda x, _: isinstance(x, Tensor),
        }
        ask: Callable[..., object] = asks.get(source.name_of(call), lambda x, _: type(x))
        is_readable = value is not _UNREADABLE and second is not _UNREADABLE
        if is_readable and ask(value, second) != ask(_A_PROXY, second):
            is_recorded = isinstance(value, Tensor) or is_traced(value)
            step = self.split(value)[1] if is_recorded else self._step_of_input(call.args[0], value, frame)
            if step := step or self._step_of_root(call.args[0], frame):
                check = "type check" if isinstance(value, Tensor) else "class check"
                self._note(check if raises else "isinstance", step)

    def _step_of_root(self, expression: ast.expr, frame: FrameType) -> Step | None:
        """The step of `x` in `x.shape[0]`."""
        while isinstance(expression, (ast.Attribute, ast.Subscript, ast.Call)):
            expression = expression.func if isinstance(expression, ast.Call) else expression.value
            if isinstance(value := self._read(expression, frame), Tensor):
                return self.step_of(value)
        return None

    def _step_of_input(self, expression: ast.expr, value: object, frame: FrameType) -> Step | None:
        """None and flags have no identity. So a variable counts as the input that has its name and value."""
        if id(value) in self._structures and not is_traced(value):
            return self._structures[id(value)][1]
        if type(value) in (tuple, dict) and Site.of_frame(frame).function == self.info.site.function:
            return self._starred.get(source.name_of(expression))
        if type(value) not in LITERALS:
            return None
        if isinstance(expression, (ast.Attribute, ast.Subscript)):
            return self._structures.get(id(self._read(expression.value, frame)), (None, None))[1]
        given, step = self._literals.get(source.name_of(expression), (_UNREADABLE, None))
        return step if given is value else None

    def _read(self, expression: ast.expr, frame: FrameType) -> object:
        """The value of an expression that has no effect, just before its line runs."""
        if source.has_no_effect(expression):
            code = compile(ast.Expression(expression), "<tensorlike>", "eval")
            with self.pause(), unobserved(), contextlib.suppress(Exception):  # such as a name not yet bound
                return eval(code, frame.f_globals, frame.f_locals)
        return _UNREADABLE


def _is_all_torchs(frame: FrameType) -> bool:
    """Whether this is one of torch's layers, and the model has no line of its own to blame."""
    is_layer = frame.f_globals.get("__name__", "").startswith("torch.nn.")
    return is_layer and not is_users(current_site(frame).file)


def _is_asked_by_model() -> bool:
    """Whether it is neither our tracer that asks nor `Tensor.__iter__`, which the stock one never reaches."""
    return not any(frame.f_globals is vars(operations) or is_tensor_iteration(frame) for frame in relays())


def _is_harmless(kind: str, frame: FrameType) -> bool:
    """A Proxy has a text and a hash, and takes part in `b, n = x.shape` and in `(1,) * n`."""
    if kind != "size as key" and any(relay.f_code in _TEXT_AND_HASH for relay in relays()):
        return True
    harmless = {"iteration": ("UNPACK_SEQUENCE",), "size as int": ("BINARY_OP", "BINARY_MULTIPLY")}
    return bytecode.running(frame) in harmless.get(kind, ())
