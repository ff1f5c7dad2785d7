"""Makes one call of a module, and writes down all that a user could see of it."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tools.fuzz.programs.forms import ATTRIBUTES
from tools.fuzz.programs.program import Call

_compiled = functools.lru_cache(maxsize=4096)(compile)
Seen = dict[str, object]  # plain values and tensors, by a path such as "result[0]" or "state.steps"


class Inputs(NamedTuple):
    args: tuple[Tensor, ...]
    kwargs: dict[str, object]
    leaves: list[Tensor]


class Outcome(NamedTuple):
    seen: Seen  # only the state, if the call raised
    error: Exception | None


def inputs_of(call: Call) -> Inputs:
    """New arguments for a call. It also seeds every generator, so that the call's draws are the same too."""
    leaves = []

    def draw(*sizes: int) -> Tensor:
        leaves.append(torch.randn(sizes, requires_grad=call.with_gradients))
        return leaves[-1].clone()

    random.seed(call.seed)
    np.random.seed(call.seed)
    torch.default_generator.manual_seed(call.seed)
    code = _compiled(f"(lambda *args, **kwargs: (args, kwargs))({call.arguments})", "<call>", "eval")
    return Inputs(*eval(code, {"draw": draw}), leaves)


def called(module: Callable[..., object], call: Call, records_gradients: bool) -> tuple[object, Inputs]:
    inputs = inputs_of(call)
    with torch.set_grad_enabled(records_gradients):
        result = module(*inputs.args, **inputs.kwargs)
        assert torch.is_grad_enabled() == records_gradients, "the call left a gradient region open"
    return result, inputs


def change(model: Any, call: Call) -> None:
    if call.change:
        torch.default_generator.manual_seed(call.seed)
        with contextlib.suppress(AttributeError):  # a shrunk program may lack what is to be changed
            exec(call.change, {**type(model).forward.__globals__, "self": model})


def observed(module: Callable[..., object], owner: nn.Module, call: Call) -> Outcome:
    """What a call does. `owner` has the state, which afterwards is cut off from the call's gradients."""
    try:
        result, inputs = called(module, call, call.with_gradients)
    except Exception as error:  # noqa: BLE001 - the judge decides what it means
        return Outcome(_copied(dict(_state(owner))), error)
    live = dict([*_parts("result", result), *_parts("input", inputs.args), *_state(owner)])
    tensors = {path: value for path, value in live.items() if isinstance(value, Tensor)}
    seen = _copied(live)
    seen["draws"] = random.random(), np.random.random(), torch.rand(()).item()
    memory: dict[int, str] = {}
    for path, tensor in tensors.items():
        if tensor.numel():
            seen[f"memory of {path}"] = memory.setdefault(tensor.untyped_storage().data_ptr(), path)
    if call.with_gradients:
        sources = {f"input {i}": leaf for i, leaf in enumerate(inputs.leaves)} | dict(
            owner.named_parameters()
        )
        seen |= _gradients(tensors, sources)
    return Outcome(seen, None)


def _gradients(tensors: dict[str, Tensor], sources: dict[str, Tensor]) -> Seen:
    ends = {path: tensor for path, tensor in tensors.items() if tensor.requires_grad}
    if not ends:
        return {}
    weights = [torch.rand(end.shape, dtype=end.dtype) for end in ends.values()]
    try:
        found = torch.autograd.grad(list(ends.values()), list(sources.values()), weights, allow_unused=True)
    except RuntimeError:  # the program wrote to a tensor that the backward pass needs
        return {"gradient fails": True}
    return {f"gradient of {name}": g for name, g in zip(sources, found, strict=True) if g is not None}


def _state(owner: nn.Module) -> Iterator[tuple[str, object]]:
    for name, buffer in owner.named_buffers():
        yield f"state.{name}", buffer
    for name in ATTRIBUTES:
        value = getattr(owner, name, ...)
        if isinstance(value, random.Random):
            yield f"state.{name}", hash(value.getstate()[1])
        elif value is not ... and not isinstance(value, nn.Module):
            yield from _parts(f"state.{name}", value)


def _parts(path: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, (list, tuple, dict)):
        yield path, f"{len(value)} items"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(f"{path}[{key}]", item)
    else:
        yield path, value


def _copied(live: Seen) -> Seen:
    return {path: v.detach().clone() if isinstance(v, Tensor) else v for path, v in live.items()}


def difference(got: Seen, expected: Seen, aspects: tuple[str, ...], tolerance: float) -> str | None:
    """The first difference among the paths that start with one of the `aspects`."""
    if "gradient fails" in expected:
        aspects = tuple(aspect for aspect in aspects if aspect != "gradient")
    for path in expected | got:
        if path.startswith(aspects):
            ours, theirs = got.get(path, "nothing"), expected.get(path, "nothing")
            # The terms of a gradient may be summed in another order.
            if not _same(ours, theirs, max(tolerance, 1e-4 * path.startswith("gradient"))):
                return f"{path} is {ours!r}, but eager gives {theirs!r}"
    return None


def _same(ours: object, theirs: object, tolerance: float) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        if torch.equal(ours, theirs):
            return True
        scale = max(1, theirs.double().nan_to_num(0, 0, 0).abs().max().item())
        return torch.allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
    if isinstance(ours, float) and isinstance(theirs, float):
        return bool(np.isclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True))
    return type(ours) is type(theirs) and ours == theirs
