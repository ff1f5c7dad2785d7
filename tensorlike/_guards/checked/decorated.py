"""Puts the checks on the function that the annotations describe, whatever decorators lie between.

A decorator may add, drop or convert arguments and results, so checks outside it would see other values.
"""

import ast
import copy
import functools
import gc
import inspect
import textwrap
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from tensorlike._base.errors import SpecError
from tensorlike._base.signatures import annotations_of, set_annotations, signature_of
from tensorlike._guards.annotations.namespaces import HintNamespace, Locals
from tensorlike._guards.annotations.reader import PatternReader
from tensorlike._guards.checked.contract import contract_of
from tensorlike._guards.checked.wrapper import checked_function

# Their wrappers pass arguments and results on as they are, by ways that cannot be read off their source.
_FORWARDING_MODULES = ("torch._dynamo", "jaxtyping", "typeguard")


def checked_callable(target: object, locals_: Locals) -> Any:
    """A copy of `target` that calls a checked function. The original stays as it is."""

    def check(inner: object) -> Any:
        return None if inner is None else checked_callable(inner, locals_)

    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(check(target.__func__))
    if isinstance(target, MethodType):
        return MethodType(check(target.__func__), target.__self__)
    if isinstance(target, property):
        return target.getter(check(target.fget)).setter(check(target.fset)).deleter(check(target.fdel))
    if isinstance(target, functools.cached_property):
        return type(target)(check(target.func))
    if isinstance(target, (functools.partial, functools.partialmethod)):
        partial = type(target)(check(target.func), *target.args, **target.keywords)
        vars(partial).update(vars(target) | vars(partial))
        return partial
    if isinstance(target, functools.singledispatchmethod):
        method = copy.copy(target)
        method.func, method.dispatcher = check(target.func), check(target.dispatcher)
        return method
    if isinstance(target, type(functools.cache(len))):
        return functools.lru_cache(**target.cache_parameters())(check(target.__wrapped__))
    if _is_dispatcher(target):
        return _checked_dispatcher(target, locals_)
    if isinstance(target, FunctionType):
        return target if contract_of(target) else _checked_through(target, locals_)
    if hasattr(target, "__wrapped__"):
        raise _out_of_reach(target)
    raise SpecError(f"@checked takes a function, a method or a class, got {type(target).__name__}")


def _out_of_reach(target: object) -> SpecError:
    name = getattr(target, "__name__", "its function")
    return SpecError(
        f"@checked cannot tell what the decorator below it passes to {name}; "
        "swap the two, so that @checked stands next to the `def`"
    )


def _checked_through(function: FunctionType, locals_: Locals) -> FunctionType:
    if not hasattr(function, "__wrapped__"):
        hidden = _hidden_function(function, locals_)
        return checked_function(function if hidden is None else _rebuilt(function, hidden, locals_), locals_)
    inner = vars(function)["__wrapped__"]
    if _only_forwards(function) or (not _can_swap(function, inner) and _takes_the_same(function, inner)):
        return checked_function(function, locals_)
    return _rebuilt(function, inner, locals_)


def _captured(function: FunctionType) -> list[object]:
    """The values in its closure and its defaults."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [*map(_content, function.__closure__ or ()), *defaults]


def _can_swap(wrapper: FunctionType, inner: object) -> bool:
    """Whether the wrapper holds the function directly, and has no second way to it that would miss checks."""
    others = [value for value in _captured(wrapper) if value is not inner and value is not wrapper]
    return any(value is inner for value in _captured(wrapper)) and not _leads_to(others, inner)


def _rebuilt(wrapper: FunctionType, inner: object, locals_: Locals) -> FunctionType:
    """What the decorator would have made of the checked function."""
    if not _can_swap(wrapper, inner):
        raise _out_of_reach(wrapper)
    replacement: object = checked_callable(inner, locals_)
    itself = CellType()
    cells = {id(inner): CellType(replacement), id(wrapper): itself}

    def swapped(value: object) -> object:
        return replacement if value is inner else value

    closure = tuple(cells.get(id(_content(cell)), cell) for cell in wrapper.__closure__ or ())
    defaults = tuple(map(swapped, wrapper.__defaults__ or ())) or None
    rebuilt = FunctionType(wrapper.__code__, wrapper.__globals__, None, defaults, closure)
    itself.cell_contents = rebuilt
    rebuilt.__kwdefaults__ = {name: swapped(value) for name, value in (wrapper.__kwdefaults__ or {}).items()}
    functools.update_wrapper(rebuilt, wrapper)
    del vars(rebuilt)["__wrapped__"]
    if hasattr(wrapper, "__wrapped__"):
        rebuilt.__dict__ = {**getattr(replacement, "__dict__", {}), **vars(rebuilt)}
        vars(rebuilt)["__wrapped__"] = replacement
        set_annotations(rebuilt, getattr(replacement, "__annotations__", {}))
    return rebuilt


def _content(cell: CellType) -> object:
    return next(iter(gc.get_referents(cell)), None)  # `cell_contents` raises if it is empty


def _takes_the_same(wrapper: FunctionType, inner: object) -> bool:
    def parameters(function: FunctionType) -> list[tuple[str, object]]:
        found = signature_of(function, follow_wrapped=False).parameters.values()
        return [(parameter.name, parameter.kind) for parameter in found]

    return isinstance(inner, FunctionType) and parameters(wrapper) == parameters(inspect.unwrap(inner))


def _hidden_function(wrapper: FunctionType, locals_: Locals, depth: int = 8) -> FunctionType | None:
    """The function with Specs inside a decorator that does without `functools.wraps`."""
    code = wrapper.__code__
    if annotations_of(wrapper).keys() & code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return None
    for inner in map(_content, wrapper.__closure__ or ()):
        if not isinstance(inner, FunctionType) or inner is wrapper or contract_of(inner):
            continue
        reader = PatternReader(HintNamespace(inspect.unwrap(inner).__globals__, locals_, {}), final=False)
        # One that was defined beside the wrapper is its helper.
        is_helper = inner.__qualname__.rpartition(".")[0] == wrapper.__qualname__.rpartition(".")[0]
        if not is_helper and reader.may_hold_specs(annotations_of(inner).values()):
            return inner
        if depth > 0 and _hidden_function(inner, locals_, depth - 1) is not None:
            return inner
    return None


def _leads_to(values: list[object], target: object, depth: int = 4) -> bool:
    if any(value is target for value in values):
        return True
    further = [
        referent
        for value in values
        if not isinstance(value, (type, ModuleType)) and not (type(value) is dict and "__builtins__" in value)
        for referent in gc.get_referents(value)
    ]
    return depth > 0 and _leads_to(further, target, depth - 1)


def _only_forwards(wrapper: object) -> bool:
    """Whether every layer hands on its arguments and returns the result, so that the checks can go outside.

    That is the better place: the stock tracer cannot take keyword-only arguments through a `*args` wrapper.
    """
    inner = getattr(wrapper, "__wrapped__", None)
    if not isinstance(wrapper, FunctionType) or not isinstance(inner, FunctionType):
        return False
    if _is_dispatcher(inner) or (hasattr(inner, "__wrapped__") and not _only_forwards(inner)):
        return False
    if wrapper.__globals__.get("__name__", "").startswith(_FORWARDING_MODULES):
        return True
    if "__beartype_wrapper" in vars(wrapper) and "__beartype_wrapper" not in vars(inner):
        return True
    if any(value is wrapper for value in _captured(wrapper)):  # it keeps state in its own attributes
        return False
    cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(wrapper.__code__))).body[0]
    except (OSError, SyntaxError):
        return False
    names = [name for name, cell in cells if _content(cell) is inner]
    return len(names) == 1 and type(definition) is ast.FunctionDef and _forwards_to(definition, names[0])


def _forwards_to(definition: ast.FunctionDef, callee: str) -> bool:
    """Whether it uses its parameters for nothing but `callee(*args, **kwargs)`, and returns just that."""
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    taken = definition.args
    vararg, kwarg = taken.vararg, taken.kwarg
    if vararg is None or kwarg is None or taken.kwonlyargs or taken.defaults:
        return False
    named = [node.arg for node in taken.posonlyargs + taken.args]
    parameters = [*named, vararg.arg, kwarg.arg]
    call = f"{callee}({', '.join([*named, '*' + vararg.arg, '**' + kwarg.arg])})"
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == callee]
    words = [node.id for node in nodes if isinstance(node, ast.Name)]
    returns = [node for node in nodes if isinstance(node, ast.Return)]
    results = [ast.unparse(node.value) if node.value else "" for node in returns]
    kept = [ast.unparse(n.targets[0]) for n in nodes if isinstance(n, ast.Assign) and n.value in calls]
    return (
        bool(calls and results)
        and all(ast.unparse(node) == call for node in calls)
        and all(words.count(name) == len(calls) for name in parameters)
        and all(
            text == call or words.count(text) == kept.count(text) + results.count(text) > 1
            for text in results
        )
    )


def _is_dispatcher(value: object) -> bool:
    return type(value) is FunctionType and value.__code__ is _DISPATCHER_CODE


_DISPATCHER_CODE: object = vars(functools)["singledispatch"](len).__code__


def _checked_dispatcher(dispatcher: Any, locals_: Locals) -> object:
    """Every implementation is checked by its own annotations, those that are registered later too."""
    rebuilt: Any = functools.singledispatch(checked_callable(dispatcher.__wrapped__, locals_))
    enter: Callable[..., object] = rebuilt.register

    def register(*arguments: object, **keywords: object) -> object:
        before = dict(rebuilt.registry)
        result = enter(*arguments, **keywords)
        if len(arguments) + len(keywords) == 1 and result is not next(iter(arguments), None):
            return functools.partial(register, *arguments, *keywords.values())  # given only the class
        for cls, function in list(rebuilt.registry.items()):
            is_annotated = isinstance(function, FunctionType) or hasattr(function, "__annotations__")
            if is_annotated and not isinstance(function, type) and function is not before.get(cls):
                enter(cls, checked_callable(function, locals_))
        return result

    for cls, function in dispatcher.registry.items():
        register(cls, function)
    rebuilt.register = register
    return rebuilt


def replace_in_dispatchers(
    original: object, replacement: Callable[..., object], values: Iterable[Any]
) -> None:
    """`@f.register` has given `f` the function already when a `@checked` above it gets its turn."""
    for value in values:
        dispatcher = value.dispatcher if type(value) is functools.singledispatchmethod else value
        if _is_dispatcher(dispatcher):
            for cls, function in list(dispatcher.registry.items()):
                if function is original:
                    dispatcher.register(cls, replacement)
