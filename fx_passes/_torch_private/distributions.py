"""What the tracer needs of `torch.distributions`, which keeps its validation private."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import constraints, dirichlet

# Whether a distribution validates, where it checks a sample, and where it works out a sample's shape.
VALIDATES, VALIDATE_SAMPLE, SHAPE_OF_SAMPLE = "_validate_args", "_validate_sample", "_extended_shape"
# The attributes behind the read-only `batch_shape` and `event_shape`.
SHAPES = ("_batch_shape", "_event_shape")
# Where `Beta` and `OneHotCategorical` keep the distribution that does their work.
HELD = ("_dirichlet", "_categorical")
# Where `MultivariateNormal` keeps its factor before broadcasting, and the function behind its `log_prob`.
OWN_SCALE_TRIL, DISTANCE = "_unbroadcasted_scale_tril", "_batch_mahalanobis"
# The `autograd.Function` behind `Beta` and `Dirichlet`, and what it calls.
DIRICHLET: type[torch.autograd.Function] = dirichlet._Dirichlet
SAMPLE_DIRICHLET: Callable[[torch.Tensor], torch.Tensor] = torch._sample_dirichlet
INDEPENDENT: type[Any] = constraints.independent


def hold_categories(categorical: Any, weights: torch.Tensor) -> None:
    """Sets what `Categorical.__init__` keeps besides its `probs` or `logits`."""
    categorical._param, categorical._num_events = weights, weights.size()[-1]


@functools.cache
def let_compilers_sample_dirichlet() -> object:
    """torch says nowhere which shapes these operators give, so it cannot compile or export them."""
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]  # as torch has it
    for name in ("_sample_dirichlet", "_dirichlet_grad"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            library.impl(name, lambda first, *_: first.new_empty(first.shape), "Meta")
    return library  # whose kernels last as long as it does
