"""Watches one call: its lines, its operations, and each annotated function that it enters or leaves."""

import ast
import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, TypeAlias

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fx_passes._check.functions import RESULT, Function, function_of
from fx_passes._check.running.broadcasts import Broadcasts
from fx_passes._check.running.failures import Failure, mismatch, statement_at
from fx_passes._check.running.reshapes import Reshapes
from fx_passes._check.targets import is_own
from fx_passes._sandbox.state.structures import tensors_in
from fx_passes._torch_private.execution import unobserved
from tensorlike import GuardError, SpecError
from tensorlike._internal import Bindings, Origin, ParsedPattern, Pattern, Site, author_of, frame_outside

_Tracer: TypeAlias = "Callable[[FrameType, str, Any], _Tracer | None]"
# An operation: its code, instruction and line, and its name.
Step: TypeAlias = tuple[CodeType, int, int, str]

_WORK_OF_AN_OPERATION: int = 2**11
_RESUMABLE: int = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE


class Breach(BaseException):
    """Ends a call that broke an annotation. The user's `except Exception` lets it through."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Watcher(TorchFunctionMode):
    """A trace function sees each call whatever decorators lie around it, so nothing is patched."""

    def __init__(self, function: Function, home: str) -> None:
        super().__init__()
        self._function = function
        self._home = home
        self.lines: dict[tuple[CodeType, int], None] = {}
        self.ranks: dict[Step, int] = {}  # of the result of each operation, the first time that it ran
        self.broadcasts = Broadcasts()
        self.reshapes = Reshapes()
        self.made_empty = False
        self.work = 0  # in elements
        self.operands: tuple[str, Sequence[Sequence[int]]] | None = None  # of the operation that failed
        # Once the arguments are ready: the names to bind if they stand only in expressions.
        self.spare_sizes: Mapping[str, int] | None = None
        self.entry: FrameType | None = None
        self.bindings: Bindings | None = None  # of the checked function
        self.return_site: Site = function.site
        self._running: dict[FrameType, tuple[Function, Bindings]] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, _: object) -> "_Tracer | None":
        code = frame.f_code
        if not is_own(code.co_filename, self._home):
            return None
        is_entry = code is self._function.code and self.entry is None and self.spare_sizes is not None
        if is_entry:
            self.entry = frame
        function = function_of(code, frame.f_globals)
        if function is not None and function.contract is not None and frame not in self._running:
            with unobserved():
                self._enter(frame, function, is_entry)
        return self._on_event

    def _enter(self, frame: FrameType, function: Function, is_entry: bool) -> None:
        arguments, bindings = dict(frame.f_locals), Bindings({})
        caller = frame_outside(frame.f_back or frame, lambda file: not is_own(file, self._home))
        is_ours = is_entry or not is_own(caller.f_code.co_filename, self._home)
        with contextlib.suppress(SpecError):
            bindings.give(function.contract.braced_sizes(arguments) if function.contract else {})
        if is_entry:
            self.bindings = bindings
            bindings.give(
                {name: size for name, size in (self.spare_sizes or {}).items() if name in _unbound(function)}
            )
        for name, pattern in function.patterns.items():
            if name in arguments and (problem := self._problem(bindings, arguments[name], pattern, name)):
                failure = mismatch(
                    f"{function.site.function} rejects {problem}", Site.of_frame(caller), "call"
                )
                ours = failure._replace(nature="rejected", site=function.site, kind="operation")
                raise Breach(ours if is_ours else failure)
        self._running[frame] = function, bindings

    def _on_event(self, frame: FrameType, event: str, value: object) -> "_Tracer":
        code = frame.f_code
        if event == "line":
            self.lines[code, frame.f_lineno] = None
        elif event == "return" and not code.co_flags & _RESUMABLE and frame in self._running:
            function, bindings = self._running.pop(frame)
            if dis.opname[code.co_code[frame.f_lasti]].startswith("RETURN_"):  # else it is raising
                with unobserved():
                    self.leave(function, bindings, value, function.patterns.get(RESULT), frame)
        return self._on_event

    def leave(
        self, function: Function, bindings: Bindings, value: object, pattern: Pattern | None, frame: FrameType
    ) -> None:
        """Holds what a function returns or yields against its annotation."""
        problem = None if pattern is None else self._problem(bindings, value, pattern, "result")
        if problem or frame is self.entry:
            self.return_site = Site(function.site.file, self._last_return(frame), function.site.function)
        if problem:
            raise Breach(mismatch(problem, self.return_site, "result"))

    def _last_return(self, frame: FrameType) -> int:
        """A `return` inside `with` or `try` ends on another line than its own."""
        code = frame.f_code
        if not any(word in Site.of_frame(frame).source for word in ("return", "yield")):
            for line in (line for each, line in reversed(self.lines) if each is code):
                if isinstance(statement := statement_at(code.co_filename, line)[0], ast.Return):
                    return statement.lineno
        return frame.f_lineno

    def _problem(self, bindings: Bindings, value: object, pattern: Pattern, label: str) -> str | None:
        try:
            bindings.enforce(value, pattern, Origin(label))
        except GuardError as error:
            return str(error)
        except SpecError:  # an iterator, or an expression whose names nothing binds
            return None
        if self.broadcasts.squares and all(spec.says_shape() for spec in ParsedPattern(pattern).specs()):
            self.broadcasts.vouch_for(tensors_in(value), is_annotated=True)
        return None

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        keywords = kwargs or {}
        try:
            result = func(*args, **keywords)
        except Exception:
            self.operands = _name_of(func), [each.shape for each in _tensors([*args, *keywords.values()])]
            raise
        if (results := _tensors((result,))) and not _is_a_guards(sys._getframe(1)):
            frame = frame_outside(sys._getframe(1), lambda file: not is_own(file, self._home))
            name = _name_of(func)
            self.ranks.setdefault((frame.f_code, frame.f_lasti, frame.f_lineno, name), results[0].ndim)
            self.work += _WORK_OF_AN_OPERATION + results[0].numel()
            self.made_empty |= results[0].numel() == 0
            operands, site = _tensors([*args, *keywords.values()]), functools.partial(Site.of_frame, frame)
            self.broadcasts.see(name, operands, results, site)
            self.reshapes.see(name, operands, results, site)
        return result


def _is_a_guards(caller: FrameType) -> bool:
    """Whether an operation is part of a guard's own work, and not the user's through another mode."""
    return (
        author_of(caller.f_code.co_filename) == "tensorlike" and caller.f_code.co_name != "__torch_function__"
    )


def _name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _tensors(values: Sequence[object]) -> list[Tensor]:
    parts = (part for value in values for part in (value if isinstance(value, (list, tuple)) else (value,)))
    return [part for part in parts if isinstance(part, Tensor) and not part.is_nested]


def _unbound(function: Function) -> set[str]:
    """The names that a matcher would meet inside an expression first, as the `n` of `"n+1"`."""
    bound: set[str] = set()
    unbound: set[str] = set()
    for shape in (shape for spec in function.specs for shape in spec.shapes):
        for _, axis in shape.positions():
            (bound if axis.kind == "name" else unbound).update(set(axis.names()) - bound)
    return unbound
