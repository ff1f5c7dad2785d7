"""`@checked`: enforces the annotations of a function, or of a dataclass's fields."""

import contextlib
import dataclasses
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable
from inspect import Parameter
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike import _dims, _level
from tensorlike._annotations import Reader, braced_names, optional, sharing_a_lone_record
from tensorlike._bindings import Bindings
from tensorlike._compilers import unscriptable
from tensorlike._dims import Dims, bindings_of, thread
from tensorlike._errors import SpecError
from tensorlike._fast import Entry, generate, never
from tensorlike._match import Scope
from tensorlike._origin import Origin
from tensorlike._patterns import EACH, VALUES, Pattern, braced_value
from tensorlike._spec import statement
from tensorlike._torch_private import compile_time, inline_only, with_all_arguments_positional

_Checked = TypeVar("_Checked", bound=Callable[..., Any])

RESULT = "return"
# Kinds of parameter by name, because dynamo would make their numbers symbolic.
_VAR_POSITIONAL, _KEYWORD_ONLY, _VAR_KEYWORD = "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"
# The stock tracer reads a root's code object and annotations, and fails on `*args` wrappers with
# keyword-only arguments. So the wrapper is generated with the very signature of the function.
# It reaches shared state through modules, which cloudpickle saves by name where it would copy the state.
_WRAPPER = """\
def make(_tl_contract, _tl_function, _tl_compiling, _tl_level, _tl_dims):
    def wrapper{signature}:
        _tl_scope = None if _tl_compiling() or _tl_level.detours else _tl_contract.bind({names})
        if _tl_scope is None:
            return _tl_contract.call(({names}))
        _tl_calls = _tl_dims.thread.calls
        _tl_calls.append(_tl_scope)
        try:
            _tl_result = _tl_function({call})
        finally:
            _tl_scope = _tl_calls.pop()
        {finish}
        return _tl_result
    return wrapper
"""
_FINISH = "_tl_contract.accepts(_tl_scope, _tl_result) or _tl_contract.finish(_tl_scope, _tl_result)"


class _Demands(NamedTuple):
    """Dynamo takes this as a constant: so it holds no dict, and its line numbers do not turn symbolic."""

    patterns: tuple[tuple[str, Pattern, Origin], ...]
    braced: tuple[str, ...]


class Contract:
    """What the annotations of one function demand. Names that do not exist yet are read at the first call."""

    def __init__(self, function: FunctionType, namespace: dict[str, Any]) -> None:
        self.function = function
        self.signature: inspect.Signature = inspect.signature(function)
        self._inner: Any = inspect.unwrap(function)
        code = self._inner.__code__
        self._site: tuple[str, int, str] = (
            code.co_filename,
            code.co_firstlineno,
            function.__qualname__.rpartition("<locals>.")[2],
        )
        self._parameters: tuple[tuple[str, str], ...] = tuple(
            (name, parameter.kind.name) for name, parameter in self.signature.parameters.items()
        )
        self._namespace = namespace
        self._asks_for_dims: bool = "current" in _names_in(code)
        self._read: _Demands | None = None
        # Not a method, since older dynamo passes only constants to a function that it runs while compiling.
        self._demands: Callable[[], _Demands] = compile_time()(
            lambda: self._read or self._resolve(final=True)
        )
        self.bind: Callable[..., Scope | None] = never
        self.accepts: Callable[..., Any] = never
        with contextlib.suppress(NameError):
            self._resolve(final=False)

    def patterns(self) -> dict[str, Pattern]:
        """The pattern of each checked argument, and of the result under RESULT."""
        return {name: pattern for name, pattern, _ in self._demands().patterns}

    def _resolve(self, final: bool) -> _Demands:
        reader = Reader(self._inner.__globals__, self._namespace, final)
        patterns: dict[str, Pattern] = {}
        for name, parameter in self.signature.parameters.items():
            pattern = reader.pattern(parameter.annotation)
            if pattern is not None:
                container = {_VAR_POSITIONAL: EACH, _VAR_KEYWORD: VALUES}.get(parameter.kind.name)
                pattern = optional(pattern) if parameter.default is None else pattern
                patterns[name] = pattern if container is None else (container, pattern)
        if (result := reader.pattern(self.signature.return_annotation)) is not None:
            if inspect.iscoroutinefunction(self._inner):
                raise SpecError(f"@checked cannot check the result of the coroutine {self._site[2]}")
            patterns[RESULT] = result
        patterns = sharing_a_lone_record(patterns)
        braced = tuple(dict.fromkeys(name for pattern in patterns.values() for name in braced_names(pattern)))
        for name in braced:
            if re.split(r"[{.}]", name)[1] not in self.signature.parameters:
                raise SpecError(f"{name} does not start with an argument of {self._site[2]}")
        self._generate(patterns, braced)
        origins = {name: Origin("result" if name == RESULT else name, *self._site) for name in patterns}
        self._read = _Demands(tuple((name, patterns[name], origins[name]) for name in patterns), braced)
        return self._read

    def _generate(self, patterns: dict[str, Pattern], braced: tuple[str, ...]) -> None:
        variables = {name: f"a{index}" for index, name in enumerate(self.signature.parameters)}
        specs = {name: statement(pattern) for name, pattern in patterns.items() if isinstance(pattern, str)}
        if specs.keys() - {RESULT} == patterns.keys() - {RESULT}:
            entries = [Entry(variables[name], spec, name) for name, spec in specs.items() if name != RESULT]
            paths = {name: name.strip("{}").partition(".") for name in braced}
            givens = {name: variables[first] + dot + rest for name, (first, dot, rest) in paths.items()}
            self.bind = generate(list(variables.values()), entries, binds=True, givens=givens)
        if RESULT in specs:
            self.accepts = generate(("scope", "result"), [Entry("result", specs[RESULT])], scoped=True)

    def call(self, values: tuple[Any, ...]) -> Any:
        """The general path, for when the generated one is not sure."""
        patterns, braced = self._demands()
        arguments = {name: value for (name, _), value in zip(self._parameters, values, strict=True)}
        dims = Dims()
        bindings = bindings_of(dims)
        bindings.give({name: braced_value(name, None, arguments) for name in braced})
        for name, pattern, origin in patterns:
            if name != RESULT:
                bindings.enforce(arguments[name], pattern, origin)
        # Compiled code may not change outside state inside a checkpoint, so it does so only if it must.
        if is_dynamo_compiling() and not self._asks_for_dims and not thread.calls:
            result = self._run(values)
        else:
            thread.calls.append(dims)
            try:
                result = self._run(values)
            finally:
                thread.calls.pop()
        self.finish(dims, result)
        return result

    def _run(self, values: tuple[Any, ...]) -> Any:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for (name, kind), value in zip(self._parameters, values, strict=True):
            if kind in (_VAR_POSITIONAL, _VAR_KEYWORD) and isinstance(value, Proxy):
                return self._run_as_root(values)
            if kind == _VAR_POSITIONAL:
                args.extend(value)
            elif kind == _VAR_KEYWORD:
                kwargs.update(value)
            elif kind == _KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
        return self.function(*args, **kwargs)

    def _run_as_root(self, values: tuple[Any, ...]) -> Any:
        """One Proxy stands for all of `*args` or `**kwargs`, which a code object lists last."""
        starred = [kind in (_VAR_POSITIONAL, _VAR_KEYWORD) for _, kind in self._parameters]
        order = sorted(range(len(values)), key=lambda index: starred[index])
        return with_all_arguments_positional(self.function, len(values))(*(values[index] for index in order))

    @inline_only
    def finish(self, call: "Scope | Dims", result: object) -> None:
        for name, pattern, origin in self._demands().patterns:
            if name == RESULT:
                bindings_of(call).enforce(result, pattern, origin)


inline_only(Contract.call, callees_too=False)
inline_only(Contract._run, callees_too=False)
inline_only(Bindings.enforce)
inline_only(Bindings.give)


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def contract_of(function: object) -> Contract | None:
    """The contract behind a `@checked` function or method."""
    contract: Contract | None = getattr(function, "_tensorlike_contract", None)
    return contract


def checked(target: _Checked) -> _Checked:
    """Enforces `Annotated[Tensor, Spec(...)]` and jaxtyping annotations on every call.

    Arguments and the result share their names. On a dataclass, it checks the fields of each new instance.
    """
    namespace = _visible_locals(sys._getframe(1))
    if isinstance(target, (staticmethod, classmethod)):
        return cast(_Checked, type(target)(_checked_function(target.__func__, namespace)))
    check = _checked_dataclass if isinstance(target, type) else _checked_function
    return cast(_Checked, check(target, namespace))


def _visible_locals(frame: FrameType | None) -> dict[str, Any]:
    """Quoted annotations may name the locals of the running class bodies, and of the function around them."""
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return {**({} if is_function else _visible_locals(frame.f_back)), **frame.f_locals}


def _checked_function(function: Any, namespace: dict[str, Any]) -> Callable[..., Any]:
    if not isinstance(function, FunctionType):
        raise SpecError(f"@checked takes a function, a method or a dataclass, got {type(function).__name__}")
    mentioned = set(re.findall(r"\w+", str(inspect.unwrap(function).__annotations__)))
    contract = Contract(function, {name: value for name, value in namespace.items() if name in mentioned})
    parameters = list(contract.signature.parameters.values())
    stars = {_VAR_POSITIONAL: "*{0}", _KEYWORD_ONLY: "{0}={0}", _VAR_KEYWORD: "**{0}"}
    source = _WRAPPER.format(
        signature=inspect.Signature([Parameter(parameter.name, parameter.kind) for parameter in parameters]),
        names="".join(f"{parameter.name}, " for parameter in parameters),
        call=", ".join(
            stars.get(parameter.kind.name, "{0}").format(parameter.name) for parameter in parameters
        ),
        finish="" if contract.signature.return_annotation in (None, "None", Parameter.empty) else _FINISH,
    )
    file = f"<checked {function.__module__}.{function.__qualname__}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    made: dict[str, Any] = {}
    # With the function's globals, the stock tracer finds the same `math` functions to wrap.
    exec(compile(source, file, "exec"), inspect.unwrap(function).__globals__, made)
    wrapper: FunctionType = made["make"](contract, function, is_dynamo_compiling, _level, _dims)
    functools.update_wrapper(wrapper, function)
    del vars(wrapper)["__wrapped__"]  # or TorchScript would compile the function without its checks
    defaults = [parameter for parameter in parameters if parameter.default is not Parameter.empty]
    wrapper.__defaults__ = tuple(p.default for p in defaults if p.kind != Parameter.KEYWORD_ONLY) or None
    wrapper.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == Parameter.KEYWORD_ONLY} or None
    wrapper.__annotations__ = _plain_annotations(function)
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    vars(wrapper).update(__signature__=contract.signature, _tensorlike_contract=contract)
    return unscriptable(wrapper)


def _plain_annotations(function: FunctionType) -> dict[str, Any]:
    """Those that the stock tracer can put into generated code, and unpickle again."""
    bases = {
        name: annotation.__origin__ if hasattr(annotation, "__metadata__") else annotation  # Annotated
        for name, annotation in function.__annotations__.items()
    }
    return {
        name: base
        for name, base in bases.items()
        if any(base is plain for plain in (torch.Tensor, int, float, bool))
    }


def _checked_dataclass(cls: Any, namespace: dict[str, Any]) -> Any:
    if not hasattr(cls, "__dataclass_fields__") or "__init__" not in vars(cls):
        raise SpecError(
            f"{cls.__name__} is not a dataclass: put @checked above @dataclass, or on its methods"
        )
    mentioned = set(re.findall(r"\w+", str([field.type for field in dataclasses.fields(cls)])))
    namespace = {cls.__name__: cls, **{name: value for name, value in namespace.items() if name in mentioned}}
    frame = sys._getframe(2)
    site: Origin = Origin(
        cls.__name__, frame.f_code.co_filename, frame.f_lineno, cls.__qualname__.rpartition("<locals>.")[2]
    )
    initialise: Callable[..., None] = cls.__init__

    @compile_time(cache=2)
    def demands(final: bool) -> "tuple[Pattern | None, Origin]":
        return Reader({}, namespace, final).pattern(cls), site

    with contextlib.suppress(NameError):
        demands(False)  # so that a malformed Spec is reported where it is written

    @functools.wraps(initialise)
    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        fields, origin = demands(True)
        if fields is not None:
            Bindings({}).enforce(self, fields, origin)

    cls.__init__ = inline_only(__init__, callees_too=False)
    return cls
