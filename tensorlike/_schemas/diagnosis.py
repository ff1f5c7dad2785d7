"""Asks the matcher about each part of a Spec in turn, so that one fault does not hide another."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.level import VALUES, current_level
from tensorlike._base.origin import Origin
from tensorlike._match.matcher import Scope, match_value, value_text
from tensorlike._nodes.targets import require
from tensorlike._schemas.entries import Stack, StackMember, are_alike, joined, stack_members
from tensorlike._schemas.failures import Failure, label_of
from tensorlike._schemas.outline import CustomCheck, Keys, TensorEntry
from tensorlike._spec.arrays import describe
from tensorlike._spec.rules import first_places
from tensorlike._spec.spec import ParsedSpec, Spec, parsed_spec

# Each part of a Spec: the kind of its failures, the options that state it, and those that qualify it.
_PARTS: list[tuple[str, list[str], list[str]]] = [
    *((name, [name], []) for name in ("shape", "dtype", "device")),
    ("gradient", ["detached", "requires_grad"], []),
    ("values", ["finite"], []),
    ("values", ["index"], []),
    ("values", ["mask"], ["dim"]),
    ("values", ["low", "high"], ["atol"]),
    *(("values", [rule], []) for rule in ("above", "below", "one_of", "none_of")),
    *(("values", [rule], ["dim", "atol"]) for rule in ("one_hot", "probabilities", "log_probabilities")),
]


@functools.lru_cache(maxsize=1024)
def _parts(text: str) -> list[tuple[str, ParsedSpec]]:
    """The kind of failure and a Spec of its own for each part of a Spec."""
    options = parsed_spec(text).options()
    parts = [("type", Spec(library=options.get("library")))]
    for kind, stating, qualifying in _PARTS:
        if any(name in options for name in stating):
            stated = {name: options[name] for name in stating + qualifying if name in options}
            parts.append((kind, Spec(**stated)))
    return [(kind, parsed_spec(str(spec))) for kind, spec in parts]


class Diagnosis:
    """Collects the failures of real values, binding names as it goes."""

    def __init__(self, scope: Scope, failures: list[Failure]) -> None:
        self.scope = scope
        self.failures = failures
        self._reported: dict[Keys, str] = {failure.path: failure.kind for failure in failures}
        self._unsound: set[Keys] = {path[:n] for path in self._reported for n in range(len(path) + 1)}

    def tensor(self, entry: TensorEntry, node: object) -> None:
        if self._reported.get(entry.path) == "coercion":
            return
        members = stack_members(node)
        if type(node) is Stack and are_alike(members):
            # The members are copied into one tensor only if its values are to be read.
            spec = parsed_spec(entry.spec)
            reads = spec.requires_grad is not None or (spec.rules is not None and current_level() >= VALUES)
            whole = joined(node)[0] if reads else members[0].stacked
            members = stack_members(whole)
        for member in members:
            if member.value is not None or not entry.optional:
                self._member(entry, member)

    def _member(self, entry: TensorEntry, member: StackMember) -> None:
        leading = [shape for owner, shape in entry.leading if self._reported.get(owner) != "batch_size"]
        is_tensor, *rest = _parts(entry.spec)
        origin = Origin(label_of(entry.path, member.position))
        broken: list[str] = []
        for kind, spec in [is_tensor, *(("batch_size", parsed_spec(shape)) for shape in leading), *rest]:
            value = member.value if kind in ("values", "gradient") else member.stacked
            if kind == "values" and spec.dtypes and "dtype" in broken:  # no index or mask at all
                continue
            try:
                self.scope = match_value(value, spec, self.scope, origin)
            except GuardError as error:
                self._add(entry.path, kind, str(error), error._bad_elements)
                broken.append(kind)
                if kind == "type":
                    break
            except SpecError:
                # It may follow from an earlier failure: a name left unbound, bounds for another shape.
                if not self.failures:
                    raise
        if set(broken) - {"values", "gradient"}:
            self._unsound.update(entry.path[:n] for n in range(len(entry.path) + 1))

    def custom(self, path: Keys, check: CustomCheck, node: object) -> None:
        """Runs a custom check, but only on what has the keys, shapes and dtypes that it was written for."""
        for value in [] if path in self._unsound else joined(node):
            condition = None
            try:
                condition = verdict(check, value, path)
                require(condition, failed_text(check), (), Origin(label_of(path)))
            except GuardError as error:
                if condition is None:
                    self._add(path, "check", f"{label_of(path)}: {error}", error._bad_elements)
                else:
                    self._add(path, "check", str(error), _false_elements(condition, value))

    def _add(self, path: Keys, kind: str, message: str, elements: tuple[Any, ...]) -> None:
        self.failures.append(Failure(path, kind, message, *elements))


def verdict(check: CustomCheck, value: object, path: Keys) -> object:
    """The result of a custom check, which must be a bool, a bool tensor or a traced value."""
    condition = check(value)
    found = describe(condition)
    if isinstance(condition, (bool, torch.SymBool, torch.fx.Proxy)) or (found and found.dtype == "bool"):
        return condition
    problem = f"must return a bool or a bool tensor, got {value_text(condition)}"
    raise SpecError(f"{label_of(path)}: the check {_name_of(check)} {problem}")


def _name_of(check: CustomCheck) -> str:
    return getattr(check, "__name__", type(check).__name__)


def failed_text(check: CustomCheck) -> str:
    return "failed the check " + _name_of(check)


def _false_elements(condition: object, value: object) -> tuple[object, ...]:
    """The last fields of a Failure: where a check's mask is false, and what `value` holds there."""
    if not isinstance(condition, Tensor) or condition.ndim == 0:
        return ()
    count, places = first_places(~condition)
    if not isinstance(value, Tensor) or value.shape[: condition.ndim] != condition.shape:
        return count, tuple(places)
    return count, tuple(places), tuple(value[place].tolist() for place in places)
