"""The shared random generators of torch, Python and NumPy, and private ones for a run to draw from."""

import contextlib
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch

from fx_passes._sandbox.state.objects import alike
from fx_passes._torch_private.execution import Operator, operator_arguments

_NOT_DRAWS = ("getstate", "get_state")
_CPU = torch.device("cpu")
_uses_cuda: Callable[[], bool] = torch.cuda.is_initialized


def libraries() -> list[ModuleType]:
    """`random` and, once loaded, `numpy.random`. Another thread may be halfway through importing that."""
    numpys = sys.modules.get("numpy.random")
    is_loading = getattr(getattr(numpys, "__spec__", None), "_initializing", False)
    return [random] if numpys is None or is_loading else [random, numpys]


def drawing_functions(library: ModuleType) -> list[str]:
    """The names that are methods of the library's hidden generator."""
    generator = library.random.__self__
    return [
        name
        for name, value in vars(library).items()
        if getattr(value, "__self__", None) is generator and name not in _NOT_DRAWS
    ]


def seed_all(seed: int) -> None:
    """Seeds all that `Generators` can restore. `torch.manual_seed` would also seed devices not yet in use."""
    torch.default_generator.manual_seed(seed)
    if _uses_cuda():
        torch.cuda.manual_seed_all(seed)
    for library in libraries():
        library.seed(seed)


def is_generator(value: object) -> bool:
    return isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random")


class Generators:
    """A snapshot of the shared random generators."""

    _live: ClassVar["weakref.WeakSet[Generators]"] = weakref.WeakSet()

    def __init__(self, is_fixed: bool = False) -> None:
        """Unless it is fixed, it moves on with the draws of other threads."""
        self.torchs: dict[torch.device, torch.Tensor] = {_CPU: _shared(_CPU)}
        for index, state in enumerate(torch.cuda.get_rng_state_all() if _uses_cuda() else ()):
            self.torchs[torch.device("cuda", index)] = state
        self.others: dict[ModuleType, object] = {library: _state_of(library) for library in libraries()}
        self._drawn_from: set[ModuleType] = set()  # by this thread, before another did
        if not is_fixed:
            self._live.add(self)

    @classmethod
    @contextlib.contextmanager
    def lent(cls) -> Iterator[None]:
        """Lets other threads run, whose draws are neither the model's nor ours to undo."""
        before = Generators(is_fixed=True)
        yield
        for device, state in before.torchs.items():
            if not torch.equal(state, now := _shared(device)):
                for each in cls._live:
                    each.torchs[device] = now
        for library in before.advanced():
            start = before.others[library]
            for each in cls._live:
                if library in each.others and not _same(library, each.others[library], start):
                    each._drawn_from.add(library)
                each.others[library] = _state_of(library)

    def advanced(self) -> list[ModuleType]:
        """The libraries, other than torch, that this thread has drawn from since."""
        return [
            library
            for library, state in self.others.items()
            if library in self._drawn_from or not _same(library, state, _state_of(library))
        ]

    def restore(self, of_torch: bool) -> None:
        for device, state in self.torchs.items() if of_torch else ():
            _set_shared(device, state)
        for library in self.advanced():
            _set_state(library, self.others[library])
        self._drawn_from.clear()


class Draws:
    """Copies of the shared generators. Setting those back after a run would rewind other threads."""

    def __init__(self, start: Generators) -> None:
        self._start = start
        self._torchs: dict[torch.device, torch.Generator] = {}
        self._others: dict[ModuleType, object] = {}

    def begin_again(self) -> None:
        self._torchs.clear()
        self._others.clear()

    def generator_of(self, library: ModuleType) -> object:
        if library not in self._others:
            self._others[library] = random.Random(0) if library is random else library.RandomState(0)
            _set_state(self._others[library], self._start.others.get(library) or _state_of(library))
        return self._others[library]

    def _generator_on(self, device: torch.device) -> torch.Generator:
        if device not in self._torchs:
            state = self._start.torchs[device] if device in self._start.torchs else _shared(device)
            self._torchs[device] = torch.Generator(device).set_state(state)
        return self._torchs[device]

    def run(
        self, operator: Operator, args: Sequence[object], kwargs: dict[str, object], has_subclass: bool
    ) -> object:
        """Calls an ATen operator that may draw."""
        given = dict(zip((name for name, _ in operator_arguments(operator)), args, strict=False)) | kwargs
        tensors = (value for value in given.values() if isinstance(value, torch.Tensor))
        if not isinstance(device := given.get("device"), torch.device):
            device = next((tensor.device for tensor in tensors), _CPU)
        is_idle = any(not given.get(name) for name in _switches(operator))
        if is_idle or given.get("generator") is not None or device.type == "meta":
            return operator(*args, **kwargs)
        generator, overload = self._generator_on(device), _with_generator(operator)
        if overload is not None and not has_subclass and len(args) <= overload[1]:
            return overload[0](*args, **{**kwargs, "generator": generator})
        shared = _shared(device)
        _set_shared(device, generator.get_state())
        try:
            return operator(*args, **kwargs)
        finally:
            generator.set_state(_shared(device))
            _set_shared(device, shared)


@functools.cache
def _switches(operator: Operator) -> list[str]:
    """The arguments without which attention and recurrent layers draw nothing."""
    return [name for name, _ in operator_arguments(operator) if name in ("dropout_p", "dropout")]


@functools.cache
def _with_generator(operator: Operator) -> tuple[Operator, int] | None:
    """The overload that takes the same arguments and a generator, with the position of that."""
    names = [name for name, _ in operator_arguments(operator) if name != "generator"]
    packet = operator.overloadpacket
    for overload in (operator, *(getattr(packet, name) for name in packet.overloads())):
        theirs = [name for name, _ in operator_arguments(overload)]
        if "generator" in theirs and [name for name in theirs if name != "generator"] == names:
            return overload, theirs.index("generator")
    return None


def _shared(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.default_generator.get_state()
    state: torch.Tensor = getattr(torch, device.type).get_rng_state(device)
    return state


def _set_shared(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        getattr(torch, device.type).set_rng_state(state, device)


def _state_of(library: ModuleType) -> object:
    return random.getstate() if library is random else library.get_state()


def _set_state(owner: Any, state: object) -> None:
    (owner.setstate if hasattr(owner, "setstate") else owner.set_state)(state)


def _same(library: ModuleType, before: object, after: object) -> bool:
    return before == after if library is random else alike(before, after)  # NumPy's state holds an array
