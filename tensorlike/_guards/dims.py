"""`Dims`: size names that several checks share."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tensorlike._base.compilers import NO_STRAY, behind, fronted_by
from tensorlike._base.errors import SpecError
from tensorlike._base.level import slow_path_reasons
from tensorlike._base.origin import caller
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import inline_only
from tensorlike._guards.bindings import Bindings
from tensorlike._match.fast import FastCheck, generate, remembered
from tensorlike._match.matcher import Scope
from tensorlike._match.patterns import Leaf
from tensorlike._match.recall import NO_NAMES, UNKNOWN, Binders, Trail, trail_from
from tensorlike._spec.spec import ShapeLike, SizeLike, Spec, parsed_spec, required, spec_parts

_T = TypeVar("_T")


class _Thread(threading.local):
    def __init__(self) -> None:
        # The running @checked calls. One stays a bare scope until somebody asks for its Dims.
        self.calls: list[Scope | Dims] = []


thread = _Thread()
_fast_checks: dict[object, Callable[..., Scope | None]] = {}


def _fast_check(spec: "Spec | ShapeLike") -> Callable[..., Scope | None]:
    text, sizes = spec_parts(spec)
    if sizes or (isinstance(spec, tuple) and any(isinstance(size, Tensor) for size in spec)):
        raise TypeError("traced sizes must stay out of the cache")
    entry = FastCheck("x", parsed_spec(text), who="who")
    return generate(("scope", "x", "who"), [entry], scoped=True, binds=True)


def _front_of_check(
    self: "Dims",
    x: Any,
    spec: "Spec | ShapeLike",
    stray: object = NO_STRAY,
    optional: bool = False,
    message: str | None = None,
    error: type[BaseException] | None = None,
) -> object:
    """Follows the trail of earlier calls while it lasts, and then asks generated code."""
    if not slow_path_reasons and stray is NO_STRAY:
        trail = self._trail
        if trail is not None and (type(x) is Tensor or type(x) is Parameter):
            try:
                passed, found = trail.onward[spec], x.shape
                after = passed.after_latest if found == passed.latest else passed.all[found]
            except UNKNOWN:
                pass
            else:
                if after is not None:
                    frame = sys._getframe(1)
                    self._trail = after
                    self._binders = (self._binders, x.dtype, frame.f_code, frame.f_lasti)
                return x
        bindings = self._bindings or bindings_of(self)
        if bindings.is_real:
            try:
                fast = _fast_checks[spec]
            except (KeyError, TypeError):
                fast = remembered(_fast_checks, spec, _fast_check)
            frame = sys._getframe(1)
            scope = fast(bindings.scope, x, (frame.f_code, frame.f_lasti))
            if scope is not None:
                bindings.scope = scope
                if trail is not None and not isinstance(spec, Spec):  # which may ask for more than sizes
                    trail.learn(spec, x, scope)
                return x
    return behind(_front_of_check, stray, self, x, spec, optional=optional, message=message, error=error)


@stored_in("tensorlike")
class Dims:
    """Size names that stay bound from one check to the next. Keywords give sizes in advance.

    Make one per call: a `Dims` that is kept remembers the first batch size that it saw.

    >>> dims = tl.Dims(obs=8)
    >>> state = dims.check(torch.zeros(32, 8), "batch obs")
    >>> dims["batch"]
    32
    """

    __slots__ = ("_binders", "_bindings", "_trail")

    def __init__(self, /, **sizes: SizeLike | Sequence[SizeLike]) -> None:
        # The names are in a trail and its binders, until `bindings_of` moves them.
        self._trail: Trail | None = NO_NAMES
        self._binders: Binders = None
        self._bindings: Bindings | None = None
        if sizes:
            self._trail = None if is_dynamo_compiling() else trail_from(sizes)
            if self._trail is None:
                bindings_of(self).give(sizes)

    @fronted_by(_front_of_check)
    def check(
        self,
        x: _T,
        spec: "Spec | ShapeLike",
        *,
        optional: bool = False,
        message: str | None = None,
        error: type[BaseException] | None = None,
    ) -> _T:
        """Checks `x` against a shape or a Spec, keeps the names that this binds, and returns `x`.

        >>> dims, state, action = tl.Dims(), torch.zeros(32, 8), torch.zeros(16, 2)
        >>> state = dims.check(state, "batch obs")
        >>> dims.check(action, "batch actions")
        Traceback (most recent call last):
        tensorlike.GuardError: action: expected [batch, actions], got f32[16, 2]
          batch is 32, set by state (f32[32, 8])
          guard at ...
        """
        spec = spec if isinstance(spec, Spec) else Spec(required(spec, "a shape or a Spec"))
        text, sizes = spec_parts(spec.replace(optional=True) if optional else spec)
        bindings_of(self).match([Leaf(x, text, caller("check", 0, message, error))], sizes)
        return x

    @inline_only
    def __getitem__(self, name: str) -> int:
        """The size bound to `name`. Under a tracer it is a traced value, which passes for an int."""
        if self._trail is not None and name in self._trail.sizes:
            return cast(int, self._trail.sizes[name])
        return cast(int, bindings_of(self).size(name))

    @inline_only
    def sizes(self, name: str) -> tuple[int, ...]:
        """The sizes bound to `*name`, typed as a tuple.

        >>> dims = tl.Dims()
        >>> rollout = dims.check(torch.zeros(128, 8, 4), "*batch obs")
        >>> dims.sizes("batch"), dims["obs"]
        ((128, 8), 4)
        """
        found = bindings_of(self).size(name.lstrip("*"))
        return (found,) if isinstance(found, int) else cast("tuple[int, ...]", found)

    __iter__: None = None  # or Python would iterate by index, since there is a __getitem__

    @staticmethod
    @inline_only
    def current() -> "Dims":
        """The names of the innermost running `@checked` call.

        >>> @tl.checked
        ... def width(x: Annotated[Tensor, tl.Spec("batch obs")]) -> int:
        ...     return tl.Dims.current()["obs"]
        >>> width(torch.zeros(32, 8))
        8
        """
        if not thread.calls:
            raise SpecError(
                "Dims.current() needs a running @checked function; "
                "under torch.compile, that function must call it in its own body"
            )
        innermost = thread.calls[-1]
        if not isinstance(innermost, Dims):
            innermost = thread.calls[-1] = dims_of(innermost)
        return innermost

    def __repr__(self) -> str:
        sizes = (f"{name.lstrip('*#')}={size}" for name, size in bindings_of(self).real_sizes().items())
        return f"Dims({', '.join(sizes)})"

    def __reduce__(self) -> tuple[object, ...]:
        make: Callable[..., Dims] = Dims  # its signature leaves out symbolic sizes
        return functools.partial(make, **bindings_of(self).real_sizes()), ()


@inline_only
def bindings_of(dims: Dims) -> Bindings:
    if dims._bindings is None:
        dims._bindings = Bindings({} if dims._trail is None else dims._trail.scope(dims._binders))
        dims._trail = None
    return dims._bindings


def dims_of(call: "Scope | Dims") -> Dims:
    """The `Dims` of one of `thread.calls`."""
    if isinstance(call, Dims):
        return call
    dims = Dims()
    dims._trail, dims._bindings = None, Bindings(call)
    return dims
