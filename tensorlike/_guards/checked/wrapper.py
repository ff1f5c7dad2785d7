"""Generates the function that stands in for a checked one."""

import functools
import inspect
import re
from inspect import Parameter
from types import FunctionType
from typing import Annotated, Any, get_args, get_origin

import torch
from torch.compiler import is_dynamo_compiling

from tensorlike._base import level
from tensorlike._base.codegen import with_signature
from tensorlike._base.compilers import unscriptable
from tensorlike._base.signatures import annotations_of, set_annotations
from tensorlike._guards import dims
from tensorlike._guards.annotations.namespaces import Locals
from tensorlike._guards.checked import streams
from tensorlike._guards.checked.contract import RESULT, Contract

# The stock tracer reads a root's code object and annotations, and fails on `*args` wrappers with
# keyword-only arguments. So the wrapper is generated with the very signature of the function.
_FUNCTION = """\
def wrapper{signature}:
    if _tl_compiling() or _tl_level.slow_path_reasons:
        return _tl_contract.call(({names}))
    _tl_are_alike, _tl_given, _tl_scope = _tl_contract.memory.usual
    if not _tl_are_alike(REMEMBERED) and (_tl_scope := _tl_contract.bind({names})) is None:
        return _tl_contract.call(({names}))
    _tl_calls = _tl_dims.thread.calls
    _tl_calls.append(_tl_scope)
    try:
        _tl_result = _tl_function({call})
    finally:
        _tl_scope = _tl_calls.pop()
    if not _tl_contract.accepts(_tl_scope, _tl_result): return _tl_contract.finish(_tl_scope, _tl_result)
    return _tl_result"""
_WITHOUT_RESULT: str = re.sub(r".*accepts.*\n", "", _FUNCTION)
# Decorators such as `torch.no_grad()` ask what kind of function they get, so the wrapper is of the same kind.
_GENERATOR = """\
def wrapper{signature}:
    _tl_call = _tl_dims.Dims()
    _tl_body = _tl_contract.start(({names}), _tl_call)
    if _tl_contract.needs_current_dims():
        _tl_body = _tl_streams.Resumed(_tl_body, _tl_call)
    return (yield from _tl_contract.finish(_tl_call, _tl_body))"""
_COROUTINE = """\
async def wrapper{signature}:
    _tl_call = _tl_dims.Dims()
    _tl_result = await _tl_streams.resumed(_tl_contract.start(({names}), _tl_call), _tl_call)
    return _tl_contract.finish(_tl_call, _tl_result)"""
_ASYNC_GENERATOR = """\
async def wrapper{signature}:
    _tl_call = _tl_dims.Dims()
    _tl_body = _tl_contract.finish(_tl_call, _tl_contract.start(({names}), _tl_call))
    _tl_step = _tl_body.asend(None)
    try:
        while True:
            try:
                _tl_item = await _tl_streams.resumed(_tl_step, _tl_call)
            except StopAsyncIteration:
                return
            try:
                _tl_step = _tl_body.asend((yield _tl_item))
            except GeneratorExit:
                raise
            except BaseException as _tl_error:
                _tl_step = _tl_body.athrow(_tl_error)
    finally:
        await _tl_streams.resumed(_tl_body.aclose(), _tl_call)"""


class _Annotations(dict[str, object]):
    """Annotations whose `get` gives only plain types, since the stock tracer writes those into its code.

    Other decorators, such as `singledispatch`, read the items, and need the annotations of all arguments.
    """

    def get(self, name: str, default: object = None, /) -> Any:  # pyre-ignore[14]: one form for all overloads
        annotation = super().get(name)
        base = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
        return base if any(base is plain for plain in (torch.Tensor, int, float, bool)) else default


def _shown_annotations(function: FunctionType) -> _Annotations:
    """The wrapper's annotations. The tracer reads the result's from a plain copy, so that one is cut down."""
    shown = _Annotations(annotations_of(function))
    result = shown.get(RESULT)
    shown.pop(RESULT, None)
    return shown if result is None else _Annotations({**shown, RESULT: result})


def _template(function: FunctionType, contract: Contract) -> str:
    if inspect.isgeneratorfunction(function):
        return _GENERATOR
    if inspect.isasyncgenfunction(function):
        return _ASYNC_GENERATOR
    if inspect.iscoroutinefunction(function):
        return _COROUTINE
    has_result = contract.signature.return_annotation not in (None, "None", Parameter.empty)
    template = _FUNCTION if has_result else _WITHOUT_RESULT
    if not contract.remembered:
        return re.sub(r".*memory.*\n|not _tl_are_alike\(REMEMBERED\) and ", "", template)
    return template.replace("REMEMBERED", ", ".join(contract.remembered))


def checked_function(
    function: FunctionType, locals_: Locals, kind: type[Contract] = Contract
) -> FunctionType:
    """A wrapper that checks each call. `function` must take and give what its signature speaks of."""
    contract = kind(function, locals_)
    inner = inspect.unwrap(function)
    # It reaches shared state through modules, which cloudpickle saves by name where it would copy the state.
    shared = {"_tl_level": level, "_tl_dims": dims, "_tl_streams": streams}
    wrapper = with_signature(
        _template(inner, contract),
        list(contract.signature.parameters.values()),
        f"<checked {function.__module__}.{function.__qualname__}>",
        {"_tl_contract": contract, "_tl_function": function, "_tl_compiling": is_dynamo_compiling, **shared},
        inner.__globals__,  # so that the stock tracer finds the same `math` functions to wrap
    )
    # Dynamo's marks on a compiled function would let an outer `torch.compile` go round the wrapper.
    functools.update_wrapper(wrapper, function, updated=())
    marks = {name: value for name, value in vars(function).items() if not re.search("dynamo|compile", name)}
    vars(wrapper).update(marks, __signature__=contract.signature, _tensorlike_contract=contract)
    del vars(wrapper)["__wrapped__"]  # or TorchScript would compile the function without its checks
    set_annotations(wrapper, _shown_annotations(function))
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return unscriptable(wrapper)
