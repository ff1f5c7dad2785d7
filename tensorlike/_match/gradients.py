"""Whether a tensor is detached or requires grad: now, or through an operator in a captured graph.

The verdict depends on the gradient mode and on what is frozen, so it is never kept from one call to the next.
"""

import json

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorlike._base import operators
from tensorlike._base.errors import SpecError
from tensorlike._base.level import is_enforced
from tensorlike._base.origin import Origin
from tensorlike._base.torch_private import is_batched, is_transformed
from tensorlike._spec.arrays import describe, summary


def gradient_fits(value: object, wanted: bool) -> bool:
    """For the fast paths: whether `value` surely requires grad, or surely does not."""
    return isinstance(value, Tensor) and not is_transformed() and _holds(value.requires_grad, wanted)


def _holds(requires_grad: bool, wanted: bool) -> bool:
    return requires_grad == wanted or (wanted and not _gradients_are_on())


def _gradients_are_on() -> bool:
    """`enable_grad` does not undo inference mode, about which dynamo cannot ask."""
    return torch.is_grad_enabled() and (is_dynamo_compiling() or not torch.is_inference_mode_enabled())


def check_gradient(value: object, wanted: bool, origin: Origin, assumed: bool) -> None:
    """Raises unless a tensor or an array requires grad or, if that is not `wanted`, is detached."""
    found = describe(value)
    assert found is not None
    if found.library not in ("torch", "numpy"):
        raise SpecError(
            f"only torch can tell whether gradients reach a value, and this is from {found.library}"
        )
    if is_dynamo_compiling() and isinstance(value, Tensor) and is_batched(value):
        keep_gradient_check(value, wanted, origin, assumed)
    elif not _holds(isinstance(value, Tensor) and _requires_grad(value), wanted):
        got = summary(found.dtype, found.shape)
        problem = f"expected a tensor that requires grad, got {got} that does not"
        problem = problem if wanted else f"expected a detached tensor, got {got} that requires grad"
        raise origin.failure(f"{problem}\n  {_cause(value, wanted)}", assumed)


def _requires_grad(tensor: Tensor) -> bool:
    """Under `torch.func` a tensor wraps others, and a gradient may reach any of them."""
    if tensor.requires_grad or is_dynamo_compiling():
        return tensor.requires_grad
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    return inner is not tensor and _requires_grad(inner)


def _cause(value: object, wanted: bool) -> str:
    is_plain = isinstance(value, Tensor) and not is_dynamo_compiling() and not is_transformed()
    if not wanted:
        remedy = "call .detach(), or use torch.no_grad(), which symbolic_trace ignores"
        if not (is_plain and isinstance(value, Tensor)):
            return remedy
        if value.grad_fn is None:
            return "it is a parameter or another leaf; call .detach()"
        return f"it was made by {value.grad_fn.name()}; {remedy}"
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
        return "only torch's floating and complex tensors can"
    if is_plain and value.is_inference():
        return "it was made under torch.inference_mode()"
    return "look for a .detach(), a torch.no_grad(), a sample() in place of rsample(), or frozen parameters"


def keep_gradient_check(tensor: Tensor, wanted: bool, origin: Origin, assumed: bool) -> None:
    """Has a captured graph check on each call, since it may be run in another gradient mode."""
    torch.ops.tensorlike.check_gradient(tensor, operators.encoded(wanted, tuple(origin), assumed))


def _run(tensor: Tensor, text: str) -> None:
    wanted, origin, assumed = json.loads(text)
    if is_enforced(assumed):
        check_gradient(tensor, wanted, Origin.of(origin), assumed)


operators.define_above_autograd("check_gradient(Tensor tensor, str text) -> ()", _run)
