"""`Check`: pandera's built-in checks become a Spec's rules, and anything else a custom check."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.limits import quoted
from tensorlike._base.origin import caller
from tensorlike._base.recording import is_tracing
from tensorlike._nodes.targets import match
from tensorlike._schemas.formats.pandera_terms import Options, rules_of
from tensorlike._spec.spec import Spec
from tensorlike.tensordict.errors import SchemaWarning

# Options of pandera's that mean nothing here, with the one value that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("groups", "groupby", "n_failure_cases", "strategy", "constraint", "statistics")),
    **dict.fromkeys(("ignore_na", "determined_by_unique"), False),
    "native": True,
}


def refuse_options(owner: str, given: Mapping[str, object], inert: Mapping[str, object]) -> None:
    """Raises for each option in `given` unless it has its `inert` value."""
    for option, value in given.items():
        if option not in inert:
            raise SpecError(f"{owner} has no option {option!r}")
        if value is not inert[option]:
            raise SpecError(f"{owner} does not support {option}={value!r}")


class Check:
    """A function of a tensor, or of the whole batch, that returns a bool or a bool tensor.

    >>> import tensorlike.tensordict as pa
    >>> pa.Tensor(checks=[pa.Check.ge(0), pa.Check(lambda x: x.sum() == 1, name="total")]).checks
    (<Check greater_than_or_equal_to(0)>, <Check total()>)
    """

    def __init__(
        self,
        check_fn: Callable[..., object],
        *,
        element_wise: bool = False,
        name: str | None = None,
        error: str | None = None,
        raise_warning: bool = False,
        title: str | None = None,
        description: str | None = None,
        **check_kwargs: object,
    ) -> None:
        if not callable(check_fn):
            raise SpecError(f"a Check needs a function, got {quoted(check_fn)}")
        refuse_options("Check", {k: v for k, v in check_kwargs.items() if k in _UNSUPPORTED}, _UNSUPPORTED)
        self._function = check_fn
        self._rules: Options | None = None  # of a built-in check that the entry's Spec takes over
        self._is_built_in = False
        self.statistics: dict[str, Any] = {k: v for k, v in check_kwargs.items() if k not in _UNSUPPORTED}
        self.name: str = name or getattr(check_fn, "__name__", type(check_fn).__name__)
        self.__name__: str = self.name if error is None else f"{self.name} ({error})"
        self.element_wise = element_wise
        self.error = error
        self.raise_warning = raise_warning
        self.title = title
        self.description = description

    def __call__(self, value: object) -> Any:
        if not self.raise_warning:
            return self._verdict(value)
        if is_tracing():
            raise SpecError(
                f"the check {self.name} has raise_warning=True, but a graph can only raise errors"
            )
        try:
            passed = bool(torch.as_tensor(self._verdict(value)).all())
        except GuardError:
            passed = False
        if not passed:
            warnings.warn(f"the check {self.__name__} failed", SchemaWarning, stacklevel=2)
        return True

    def _verdict(self, value: Any) -> object:
        try:
            return self._each(value) if self.element_wise else self._function(value, **self.statistics)
        except Exception as error:
            if is_tracing() or isinstance(error, GuardError):
                raise
            # To pandera, a check that raises is a check that failed.
            raise GuardError(f"the check {self.__name__} raised {error!r}") from error

    def __repr__(self) -> str:
        return f"<Check {self.name}({', '.join(map(repr, self.statistics.values()))})>"

    def _each(self, tensor: torch.Tensor) -> object:
        try:
            return self._function(tensor, **self.statistics)
        except (RuntimeError, ValueError):  # written for one number, like `0 < x < 1`
            verdicts = [bool(self._function(element, **self.statistics)) for element in tensor.flatten()]
            return torch.tensor(verdicts, dtype=torch.bool).view(tensor.shape)

    @classmethod
    def equal_to(cls, value: object, **options: object) -> "Check":
        """Every element is `value`. Also called `eq`."""
        return built_in("equal_to", {"value": value}, options)

    @classmethod
    def not_equal_to(cls, value: object, **options: object) -> "Check":
        """No element is `value`. Also called `ne`."""
        return built_in("not_equal_to", {"value": value}, options)

    @classmethod
    def greater_than(cls, min_value: object, **options: object) -> "Check":
        """Every element is above `min_value`. Also called `gt`."""
        return built_in("greater_than", {"min_value": min_value}, options)

    @classmethod
    def greater_than_or_equal_to(cls, min_value: object, **options: object) -> "Check":
        """Every element is at least `min_value`. Also called `ge`."""
        return built_in("greater_than_or_equal_to", {"min_value": min_value}, options)

    @classmethod
    def less_than(cls, max_value: object, **options: object) -> "Check":
        """Every element is below `max_value`. Also called `lt`."""
        return built_in("less_than", {"max_value": max_value}, options)

    @classmethod
    def less_than_or_equal_to(cls, max_value: object, **options: object) -> "Check":
        """Every element is at most `max_value`. Also called `le`."""
        return built_in("less_than_or_equal_to", {"max_value": max_value}, options)

    @classmethod
    def in_range(
        cls,
        min_value: object,
        max_value: object,
        include_min: bool = True,
        include_max: bool = True,
        **options: object,
    ) -> "Check":
        """Every element lies between the two values. Also called `between`."""
        ends = {"min_value": min_value, "max_value": max_value}
        return built_in("in_range", {**ends, "include_min": include_min, "include_max": include_max}, options)

    @classmethod
    def isin(
        cls, *values: object, allowed_values: Iterable[object] | None = None, **options: object
    ) -> "Check":
        """Every element is among the values, given as one collection or as separate arguments."""
        return built_in("isin", {"allowed_values": _members(values, allowed_values)}, options)

    @classmethod
    def notin(
        cls, *values: object, forbidden_values: Iterable[object] | None = None, **options: object
    ) -> "Check":
        """No element is among the values, given as one collection or as separate arguments."""
        return built_in("notin", {"forbidden_values": _members(values, forbidden_values)}, options)

    eq: ClassVar[Callable[..., "Check"]] = equal_to
    ne: ClassVar[Callable[..., "Check"]] = not_equal_to
    gt: ClassVar[Callable[..., "Check"]] = greater_than
    ge: ClassVar[Callable[..., "Check"]] = greater_than_or_equal_to
    lt: ClassVar[Callable[..., "Check"]] = less_than
    le: ClassVar[Callable[..., "Check"]] = less_than_or_equal_to
    between: ClassVar[Callable[..., "Check"]] = in_range


def _members(values: tuple[object, ...], named: Iterable[object] | None) -> list[object]:
    if bool(values) == (named is not None):
        raise SpecError("give the values once: as one collection, or as separate arguments")
    if named is not None:
        return list(named)
    first = values[0]
    return list(first if len(values) == 1 and isinstance(first, Iterable) else values)


def _meets(spec: str, words: str, tensor: object, **_statistics: object) -> bool:
    """The function of a built-in check that runs alone. Pickles name it."""
    match((tensor,), ((spec, *caller("validate", None, words)),))
    return True


def built_in(name: str, statistics: Mapping[str, object], options: Mapping[str, Any]) -> Check:
    rules = rules_of(name, statistics)
    words = options.get("error") or f"failed the check {options.get('name') or name}"
    check = Check(functools.partial(_meets, str(Spec(**rules)), words), **{"name": name, **options})
    refuse_options(f"Check.{name}", check.statistics, {})
    check.statistics, check._is_built_in = dict(statistics), True
    # A rule has no room for the user's own words and cannot merely warn, so such a check runs alone.
    if check.name == name and check.error is None and not check.raise_warning:
        check._rules = rules
    return check


def as_checks(checks: object) -> list[Check]:
    given = [] if checks is None else checks if isinstance(checks, (list, tuple)) else [checks]
    return [_as_check(check) for check in given]


def _as_check(check: Any) -> Check:
    if isinstance(check, Check):
        return check
    if not hasattr(check, "_check_fn"):
        return Check(check)
    # pandera.tensordict has no Check, so migrated code may still import pandera's own.
    unsupported = {"groupby": check.groupby, "n_failure_cases": check.n_failure_cases}
    refuse_options("Check", unsupported, _UNSUPPORTED)
    options = {name: getattr(check, name) for name in ("name", "raise_warning", "title", "description")}
    original = str(getattr(check._check_fn, "__name__", None))
    if type(check._check_fn).__module__.startswith("pandera."):
        own_words = not str(check.error).startswith(original + "(")
        return built_in(original, check.statistics, {**options, "error": check.error if own_words else None})
    return Check(
        check._check_fn, element_wise=check.element_wise, error=check.error, **options, **check._check_kwargs
    )
