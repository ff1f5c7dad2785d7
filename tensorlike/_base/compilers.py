"""Prepares our functions for the compilers that read Python: dynamo and TorchScript."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import NoReturn, cast

from tensorlike._base.errors import SpecError
from tensorlike._base.stored import Decorator
from tensorlike._base.torch_private import Function, for_dynamo, inline_only

NO_STRAY: object = object()


def guard(function: Function) -> Function:
    """Marks a public guard or a node target."""
    return inline_only(unscriptable(function))


def fronted_by(front: Callable[..., object]) -> Decorator:
    """Puts a fast path in the place of a function, which stays its `__wrapped__` and is what dynamo reads.

    Keyword-only defaults would add a quarter to the time of a check. So `front` has ordinary defaults, after
    a parameter `stray=NO_STRAY` that catches a positional argument too many, for the function to refuse.
    """

    def decorate(function: Function) -> Function:
        functools.update_wrapper(front, inline_only(function))
        for_dynamo(front, function)
        return cast(Function, inline_only(front))

    return cast(Decorator, decorate)


def behind(front: Callable[..., object], stray: object, *args: object, **kwargs: object) -> object:
    """Calls the function that `front` stands for."""
    strays = () if stray is NO_STRAY else (stray,)
    return vars(front)["__wrapped__"](*args, *strays, **kwargs)


def unscriptable(function: Function) -> Function:
    """Makes `torch.jit.script` stop at `function` and say what to do instead."""
    name: str = cast(FunctionType, function).__name__

    def refuse_to_script() -> NoReturn:
        raise SpecError(
            f"TorchScript cannot compile {name}. Trace the model, then script "
            "fx_passes.lower_guards(traced, target='script')"
        )

    vars(function)["__prepare_scriptable__"] = refuse_to_script
    return function
