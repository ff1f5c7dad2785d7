"""The shared random generators of torch, Python and NumPy."""

import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from fx_passes._tracer.state import alike

_NOT_DRAWS = ("getstate", "get_state")
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized


def libraries() -> list[ModuleType]:
    """Those whose draws a graph would freeze."""
    return [random, *filter(None, [sys.modules.get("numpy.random")])]


def drawing_functions(library: ModuleType) -> list[str]:
    """The names that are methods of the library's hidden generator."""
    generator = library.random.__self__
    return [
        name
        for name, value in vars(library).items()
        if getattr(value, "__self__", None) is generator and name not in _NOT_DRAWS
    ]


def seed_all(seed: int) -> None:
    """Those that `Generators` can restore. `torch.manual_seed` would also seed devices not yet in use."""
    torch.default_generator.manual_seed(seed)
    if _uses_cuda():
        torch.cuda.manual_seed_all(seed)
    for library in libraries():
        library.seed(seed)


def is_generator(value: object) -> bool:
    return isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")


class Generators:
    """Their state at one moment."""

    # How often other threads have drawn during traces. That is neither the model's nor ours to undo.
    draws_elsewhere: int = 0

    def __init__(self) -> None:
        self._torch: torch.Tensor = torch.get_rng_state()
        self._cuda: list[torch.Tensor] = torch.cuda.get_rng_state_all() if _uses_cuda() else []
        self._others: dict[ModuleType, Any] = {library: _state_of(library) for library in libraries()}
        self._draws_before: int = Generators.draws_elsewhere

    def advanced(self) -> list[ModuleType]:
        """The libraries, other than torch, that this thread has drawn from since."""
        changed = [library for library, state in self._others.items() if not _same(state, _state_of(library))]
        return changed if Generators.draws_elsewhere == self._draws_before else []

    def restore(self, of_torch: bool) -> None:
        if of_torch:
            torch.set_rng_state(self._torch)
            torch.cuda.set_rng_state_all(self._cuda)
        for library in self.advanced():
            (random.setstate if library is random else library.set_state)(self._others[library])


def _state_of(library: ModuleType) -> Any:
    return random.getstate() if library is random else library.get_state()


def _same(before: Any, after: Any) -> bool:
    return bool(before == after) if isinstance(before[0], int) else alike(before, after)
