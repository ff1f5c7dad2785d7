"""The functions that guard nodes call. Given a traced value, each records itself instead.

Saved modules name these functions and hold their arguments, so both are a stored format: only add to them.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import Any, TypeAlias, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.fx.node import Argument, map_aggregate
from typing_extensions import Unpack

from tensorlike._base.errors import SpecError
from tensorlike._base.level import VALUES, is_enforced, set_level, slow_path_reasons
from tensorlike._base.limits import plain_parts, require_within
from tensorlike._base.origin import Origin, StoredOrigin, caller
from tensorlike._base.recording import recorder_for, stored_origin, warn_if_frozen
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import is_decided, may_be_symbolic, refuted
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._base.torch_private import assert_symbolic, for_dynamo, is_fake, is_jit_tracing
from tensorlike._base.torch_private_dynamo import trust_own_code
from tensorlike._base.types import Sizes
from tensorlike._match.ahead import match_ahead
from tensorlike._match.aten import keep_in_graph, keep_inputs_alike
from tensorlike._match.fast import FastCheck, generate, never, remembered
from tensorlike._match.matcher import Scope, match_value, size_in, static_message, value_text, with_sizes
from tensorlike._match.pattern_matcher import match_pattern
from tensorlike._match.patterns import Pattern
from tensorlike._match.values import check_all, filled
from tensorlike._spec.arrays import as_tensor, describe
from tensorlike._spec.bounds import read_flag
from tensorlike._spec.spec import ParsedSpec, parsed_spec
from tensorlike._spec.tensor_bounds import outside, surely_inside, varies
from tensorlike._trees.memory import Labelled, alias_problem, outside_compilers, why_not_mutable

# A pattern and a stored origin.
StoredClause: TypeAlias = tuple[Pattern, Unpack[tuple[str | int | None, ...]]]

TENSOR, NOT_NONE = "tensor", "not None"
_REAL_NAMES = "_tensorlike_real_names"
_FUNCTIONS: tuple[type[object], ...] = (FunctionType, MethodType, BuiltinMethodType)


def read_clause(clause: StoredClause) -> tuple[Pattern, Origin]:
    parts: Any = clause  # pyre cannot index a tuple with a variadic part
    return parts[0], Origin.of(parts[1:])


def _fast_match(
    clauses: tuple[StoredClause, ...], given: tuple[str, ...] = (), assumed: bool = False
) -> Callable[..., Scope | None]:
    entries = []
    for index, (pattern, origin) in enumerate(map(read_clause, clauses)):
        if not isinstance(pattern, str):
            return never
        entries.append(FastCheck(f"values[{index}]", parsed_spec(pattern), origin.label))
    givens = {name: f"g{index}" for index, name in enumerate(given)}
    parameters = ["scope", "values", *givens.values()]
    return generate(parameters, entries, scoped=True, binds=True, givens=givens, assumed=assumed)


_fast_checks: dict[object, Callable[..., Scope | None]] = {}  # by their clauses alone
_other_fast_match: Callable[..., Callable[..., Scope | None]] = functools.lru_cache(4096)(_fast_match)


def fast_check(clauses: Any) -> Callable[..., Scope | None]:
    """The fast path of a `match` without `sizes` or `assumed`. It takes a scope and the values."""
    try:
        return _fast_checks[clauses]
    except (KeyError, TypeError):
        return remembered(_fast_checks, clauses, _fast_match)


@stored_in("tensorlike._nodes")
@NodeTarget("varies")
def match(
    values: tuple[object, ...],
    clauses: tuple[StoredClause, ...],
    scope: Scope | None = None,
    sizes: Mapping[str, object] | None = None,
    assumed: bool = False,
) -> Scope:
    """Holds each value against its clause. Names start from `scope` and `sizes`; the result is a scope.

    Under a tracer, a traced value stands for each scope.
    """
    if is_dynamo_compiling():
        trust_own_code()
        if not (scope or sizes) and (result := match_ahead(values, clauses, assumed)) is not None:
            return result
    elif not slow_path_reasons and (scope is None or type(scope) is dict):
        if sizes:
            result = _other_fast_match(clauses, tuple(sizes), assumed)(scope or {}, values, *sizes.values())
        elif assumed:
            result = _other_fast_match(clauses, (), True)(scope or {}, values)
        else:
            result = (_fast_checks.get(clauses) or fast_check(clauses))(scope or {}, values)
        if result is not None:
            return result
    recorder = recorder_for(values, sizes, scope if isinstance(scope, Proxy) else None)
    if recorder is None:
        return _match_all(values, clauses, with_sizes(scope, sizes), assumed)
    for value, clause in zip(values, clauses, strict=True):  # a node copies its arguments, part by part
        require_within(value, plain_parts, read_clause(clause)[1].label)
    parsed = map(read_clause, clauses)
    stored = tuple((pattern, *stored_origin(recorder, origin)) for pattern, origin in parsed)
    # Defaults are left out, to keep the generated code readable.
    keywords = {"scope": scope, "sizes": sizes or None, "assumed": assumed or None}
    traced = recorder.record(match, (values, stored), {k: v for k, v in keywords.items() if v is not None})
    if isinstance(traced, Proxy):
        vars(traced)[_REAL_NAMES] = _real_names(values, clauses, scope, sizes)
    return cast(Scope, traced)


def _match_all(
    values: tuple[object, ...], clauses: tuple[StoredClause, ...], scope: Scope, assumed: bool
) -> Scope:
    for value, clause in zip(values, clauses, strict=True):
        pattern, origin = read_clause(clause)
        scope = match_pattern(value, pattern, scope, origin, assumed)
    return scope


def _real_names(
    values: tuple[object, ...],
    clauses: tuple[StoredClause, ...],
    scope: object,
    sizes: Mapping[str, object] | None,
) -> Scope:
    """The names that buffers bind before any traced value has, which the model may use as plain ints."""
    known: Scope = vars(scope).get(_REAL_NAMES, {}) if isinstance(scope, Proxy) else {}
    is_real = all([isinstance(value, torch.Tensor) for value in values])
    is_real = is_real and all([isinstance(size, int) for size in (sizes or {}).values()])
    if not is_real or (scope is not None and not known):
        return known
    with set_level("off"), contextlib.suppress(SpecError):  # the graph gives the verdict
        known = with_sizes(known, sizes)
        for value, (pattern, origin) in zip(values, map(read_clause, clauses), strict=True):
            known = match_pattern(value, pattern, known, origin)
    return known


@stored_in("tensorlike._nodes")
@NodeTarget("varies")
def match_options(
    value: object, options: dict[str, object], origin: StoredOrigin, assumed: bool = False
) -> None:
    """Like `match`, for `Spec(**options)` where an option is known only at run time. `rank` is one too."""
    if recorded(match_options, (value, options), origin, assumed):
        return
    low, high = options.get("low"), options.get("high")
    if (low is None and high is None) or not any([varies(part) for part in (low, high, options.get("atol"))]):
        match_pattern(value, ParsedSpec.from_options(options).text, {}, Origin.of(origin), assumed)
        return
    optional = read_flag(options.get("optional") or False, "optional")
    match_value(value, parsed_spec("[...] optional" if optional else "[...]"), {}, Origin.of(origin), assumed)
    if value is not None and is_enforced(assumed, VALUES):
        tensor, atol = as_tensor(value), options.get("atol")
        if not surely_inside(tensor, low, high, atol):
            inside = ~outside(tensor, low, high, atol)
            check_all(inside, "expected values between {} and {}", (low, high), Origin.of(origin), assumed)


@stored_in("tensorlike._nodes")
@NodeTarget("varies")
def require(
    condition: object, template: str, values: tuple[object, ...], origin: StoredOrigin, assumed: bool = False
) -> None:
    """Raises `template.format(*values)` unless `condition` is true; for a tensor, true everywhere."""
    if not is_dynamo_compiling() and condition is True and not slow_path_reasons:
        return
    if recorder_for(condition, values) is not None:
        shown = map_aggregate(cast(Argument, values), _storable)
        recorded(require, (condition, template, shown), origin, assumed)
        warn_if_frozen(template, Origin.of(origin))
        return
    if describe(condition) is not None:
        if is_enforced(assumed, VALUES):
            check_all(as_tensor(condition), template, values, Origin.of(origin), assumed)
    elif is_enforced(assumed):
        if isinstance(condition, (int, torch.SymInt)) and not isinstance(condition, bool):
            condition = condition != 0
        elif not isinstance(condition, (bool, torch.SymBool)):
            # Python takes these as true whatever they hold or return.
            if not assumed and isinstance(condition, (list, tuple, GeneratorType, *_FUNCTIONS)):
                kind = type(condition).__name__
                raise SpecError(f"a {kind} is no condition for check; use all(...), len(...) or a call")
            condition = bool(condition)
        if refuted(condition):
            raise Origin.of(origin).failure(filled(template, values), assumed)
        if may_be_symbolic(condition):
            assert_symbolic(condition, static_message(Origin.of(origin), template))
        if is_decided(condition):
            keep_inputs_alike(Origin.of(origin), template, assumed)


def _storable(value: Argument) -> Argument:
    """Turns into text a value for the message that a graph cannot hold, such as an Enum or a Path."""
    traced = isinstance(value, (Proxy, torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
    plain = value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device)
    return value if traced or plain else f"{value}"


@stored_in("tensorlike._nodes")
@NodeTarget("type")
def has_type(value: object, kind: str, origin: StoredOrigin, assumed: bool = False) -> None:
    """Raises, at every level, unless `value` is a torch tensor or is not None. `"tensor?"` admits None."""
    if not isinstance(value, torch.Tensor) or slow_path_reasons:
        _has_type(value, kind, origin, assumed)


def _has_type(value: object, kind: str, origin: StoredOrigin, assumed: bool = False) -> None:
    # A container of Proxies is a real value: no tensor, and not None.
    may_be_traced = isinstance(value, (Proxy, torch.Tensor)) or recorder_for() is not None
    if may_be_traced and recorded(has_type, (value, kind), origin, assumed):
        return
    present = value is not None and (kind == NOT_NONE or isinstance(value, torch.Tensor))
    if not present and not (value is None and kind == TENSOR + "?"):
        expected = "a value" if kind == NOT_NONE else "a tensor"
        raise Origin.of(origin).failure(f"expected {expected}, got {value_text(value)}", assumed)
    if is_dynamo_compiling() or not is_jit_tracing():  # which takes nothing but tensors
        keep_in_graph(value, parsed_spec("[...]"), {}, Origin.of(origin), assumed=True)


for_dynamo(has_type, _has_type)


@stored_in("tensorlike._nodes")
@NodeTarget("storage")
def mutable(value: object, optional: bool, origin: StoredOrigin, assumed: bool = False) -> None:
    """Raises if a write to `value` might be seen through anything else."""
    if recorded(mutable, (value, optional), origin, assumed) or (value is None and optional):
        return
    if is_enforced(assumed):
        if not isinstance(value, torch.Tensor):
            raise Origin.of(origin).failure(f"expected a tensor, got {value_text(value)}", assumed)
        reason = outside_compilers(why_not_mutable, "assert_can_mut")(value)
        if reason is not None and not is_fake(value):
            raise Origin.of(origin).failure(f"{value_text(value)} cannot be overwritten: {reason}", assumed)


@stored_in("tensorlike._nodes")
@NodeTarget("storage")
def no_alias(
    left: Labelled, right: Labelled, optional: bool, origin: StoredOrigin, assumed: bool = False
) -> None:
    """Raises if the two sides share storage. Each is a tuple of (label, tensor or tree)."""
    if recorded(no_alias, (left, right, optional), origin, assumed):
        return
    if is_enforced(assumed):
        problem = outside_compilers(alias_problem, "assert_no_alias")(left, right, optional)
        if problem is not None:
            raise Origin.of(origin).failure(problem, assumed)


@stored_in("tensorlike._nodes")
@NodeTarget(only_reads=True, inlined=True)
def bound(scope: Scope, name: str) -> Sizes:
    """The size that `name` has in the result of a `match`. This is no guard."""
    call = recorded(bound, (scope, name), deciding=(scope,) if isinstance(scope, Proxy) else ())
    if call is None:
        return bound_size(scope, name)
    size = call.result
    real = size_in(vars(scope).get(_REAL_NAMES, {}), name) if isinstance(scope, Proxy) else None
    if real is None:
        return size
    words = f"{name} is {{}}, but the graph was traced for {real}"
    require(size == real, words, (size,), caller("", None), assumed=True)
    return real


def bound_size(scope: Scope, name: str) -> Sizes:
    size = size_in(scope, name)
    if size is None:
        names = ", ".join([key.lstrip("*#") for key in scope]) or "none"
        raise UnboundNameError(f"no check has bound {name!r}; the bound names are: {names}")
    return size


class UnboundNameError(SpecError, KeyError):
    """Misuse, and also what Python expects of a failed lookup."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes
