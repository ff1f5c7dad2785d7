"""Prepares our functions for the compilers that read Python: dynamo and TorchScript."""

from types import FunctionType
from typing import NoReturn, cast

from tensorlike._base.errors import SpecError
from tensorlike._base.torch_private import Function, inline_only


def guard(function: Function) -> Function:
    """Marks a public guard or a node target."""
    return inline_only(unscriptable(function))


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
