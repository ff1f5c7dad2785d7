"""pandera's built-in checks and its schema files, in our terms."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from tensorlike._base.errors import SpecError
from tensorlike._schemas.formats.documents import brief, keys_in, located, require_known
from tensorlike._schemas.outline import Keys, Outline, make_outline, parse_path
from tensorlike._spec.bounds import Bound, extent, read_bound, read_number
from tensorlike._spec.spec import ShapeLike, Spec

Options = dict[str, Any]


def _in_range(
    min_value: object, max_value: object, include_min: bool = True, include_max: bool = True
) -> Options:
    if not (isinstance(include_min, bool) and isinstance(include_max, bool)):
        raise SpecError("include_min and include_max must be true or false")
    return {"low" if include_min else "above": min_value, "high" if include_max else "below": max_value}


def _equal_to(value: object) -> Options:
    value = read_bound(value, "the value of equal_to")
    return {"low": value, "high": value} if isinstance(value, tuple) else {"one_of": [value]}


BUILT_IN: dict[str, Callable[..., Options]] = {
    "equal_to": _equal_to,
    "not_equal_to": lambda value: {"none_of": [read_number(value, "the value of not_equal_to")]},
    "greater_than": lambda min_value: {"above": min_value},
    "greater_than_or_equal_to": lambda min_value: {"low": min_value},
    "less_than": lambda max_value: {"below": max_value},
    "less_than_or_equal_to": lambda max_value: {"high": max_value},
    "in_range": _in_range,
    "isin": lambda allowed_values: {"one_of": allowed_values},
    "notin": lambda forbidden_values: {"none_of": forbidden_values},
    "no_nan": lambda: {"low": -torch.inf},
    "no_inf": lambda: {"none_of": [-torch.inf, torch.inf]},
}
_COMBINED: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("low", "above"), lambda a, b: _elementwise(max, a, b)),
    **dict.fromkeys(("high", "below"), lambda a, b: _elementwise(min, a, b)),
    "one_of": lambda a, b: set(a) & set(b),
    "none_of": lambda a, b: {*a, *b},
}


def rules_of(name: object, statistics: Mapping[str, object]) -> Options:
    """The options of a Spec that say what one of pandera's built-in checks says."""
    if not isinstance(name, str) or name not in BUILT_IN:
        raise SpecError(f"the check {brief(name)} is not built in; those that are: {', '.join(BUILT_IN)}")
    expected = inspect.signature(BUILT_IN[name])
    try:
        expected.bind(**statistics)
    except TypeError as error:
        raise SpecError(f"{name} takes ({', '.join(expected.parameters)}): {error!s:.200}") from None
    stated = BUILT_IN[name](**statistics)
    if any(value is None for value in stated.values()):
        raise SpecError(f"{name} needs a value for each of {', '.join(statistics)}")
    canonical = Spec(**stated).options
    return {option: canonical[option] for option in stated}


def spec_of(dtype: object, shape: "ShapeLike | None", optional: bool, rules: Iterable[Options]) -> Spec:
    """The Spec of one of pandera's entries. Where two checks state the same rule, both must hold."""
    merged: Options = {}
    for options in rules:
        for option, value in options.items():
            merged[option] = _COMBINED[option](merged[option], value) if option in merged else value
    if isinstance(shape, (tuple, list)) and any(
        isinstance(size, (int, float)) and size == -1 for size in shape
    ):
        raise SpecError("a size cannot be -1; None (null in a file) stands for any size")
    return Spec(shape, dtype=torch_dtype(dtype), optional=optional, **merged)


def torch_dtype(dtype: object) -> object:
    """The dtype in a DataType, or behind a name: as in torch, "float" is float32. Others stay as they are."""
    named = getattr(dtype, "type", None)
    if isinstance(dtype, str):
        named = vars(torch).get(dtype.removeprefix("torch."))
    return named if isinstance(named, torch.dtype) else dtype


def keys_of(key: object) -> Keys:
    """The path that a key means to pandera, for which text is always one key, dots and all."""
    return (key,) if isinstance(key, str) else parse_path(key)


def from_pandera_document(document: dict[str, object]) -> Outline:
    if document["schema_type"] != "tensordict":
        raise SpecError(f"schema_type must be 'tensordict', got {brief(document['schema_type'])}")
    options = ("batch_size", "coerce", "strict", "name", "title", "description", "metadata")
    require_known(document, ("schema_type", "version", "keys", "dtype", *options))
    placed = []
    for key, entry in keys_in(document).items():
        with located(keys_of(key)):
            placed.append((keys_of(key), _tensor(entry, document.get("dtype"))))
    stated = {name: document[name] for name in options if document.get(name) is not None}
    return make_outline(placed, **stated)


def _tensor(entry: object, shared_dtype: object) -> Outline:
    if not isinstance(entry, dict):
        raise SpecError(f"expected a mapping with dtype, shape and checks, got {brief(entry)}")
    options = ("coerce", "title", "description")
    require_known(entry, ("dtype", "shape", "nullable", "required", "checks", *options))
    nullable, required = entry.get("nullable", False), entry.get("required", True)
    if not (isinstance(nullable, bool) and isinstance(required, bool)):
        raise SpecError("nullable and required must be true or false")
    rules = [rules_of(name, statistics) for name, statistics in _checks(entry.get("checks") or [])]
    spec = spec_of(shared_dtype or entry.get("dtype"), entry.get("shape"), nullable or not required, rules)
    return make_outline(spec, **{name: entry[name] for name in options if name in entry})


def _checks(checks: object) -> list[tuple[object, dict[str, object]]]:
    if isinstance(checks, dict) and all(isinstance(statistics, dict) for statistics in checks.values()):
        checks = [{**statistics, "options": {"check_name": name}} for name, statistics in checks.items()]
    if not isinstance(checks, list):
        raise SpecError(f"checks must be a list, got {brief(checks)}")
    found = []
    for check in checks:
        options = check.get("options") if isinstance(check, dict) else None
        if not isinstance(options, dict):
            raise SpecError(f"each check needs options with a check_name, got {brief(check)}")
        require_known(options, ("check_name",))
        statistics = {name: _numbers(value) for name, value in check.items() if name != "options"}
        found.append((options.get("check_name"), statistics))
    return found


def _numbers(value: object) -> object:
    """YAML takes `1e-3` and `inf` for text."""
    if isinstance(value, str):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(value)
    return [_numbers(item) for item in value] if isinstance(value, list) else value


def _elementwise(pick: Callable[..., float], a: Bound, b: Bound) -> Bound:
    """Broadcasts in Python, since no tensor holds both large integers and fractions exactly."""
    deeper = len(extent(a)) - len(extent(b))
    if deeper:
        return _elementwise(pick, a, (b,)) if deeper > 0 else _elementwise(pick, (a,), b)
    if not (isinstance(a, tuple) and isinstance(b, tuple)):
        return pick(a, b)
    if len(a) != len(b) and 1 not in (len(a), len(b)):
        raise SpecError(f"bounds of shapes {list(extent(a))} and {list(extent(b))} cannot fit one tensor")
    return tuple(_elementwise(pick, a[n % len(a)], b[n % len(b)]) for n in range(max(len(a), len(b))))
