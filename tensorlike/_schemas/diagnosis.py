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
from tensorlike._schemas.entries import Stack, StackMember, are_alike, joined, pieces
from tensorlike._schemas.failures import Failure, label_of
from tensorlike._schemas.outline import CustomCheck, Keys, TensorEntry
from tensorlike._spec.arrays import describe
from tensorlike._spec.rules import first_places
from tensorlike._spec.spec import ParsedSpec, Spec, parsed_spec

# Each part of a Spec: the kind of its failures, the options that state it, and those that qualify it.
_PARTS: list[tuple[str, list[str], list[str]]] = [
    *((name, [name], []) for name in ("shape", "dtype", "device")),
    ("values", ["finite"], []),
    ("values", ["low", "high"], ["atol"]),
    *(("values", [rule], []) for rule in ("above", "below", "one_of", "none_of")),
    *(("values", [rule], ["dim", "atol"]) for rule in ("one_hot", "probabilities")),
]


@functools.lru_cache(maxsize=1024)
def _parts(text: str) -> list[tuple[str, ParsedSpec]]:
    """The kind of failure and the statement for each part of a Spec."""
    options = parsed_spec(text).options()
    parts = [("type", Spec(library=options.get("library")))]
    for kind, stating, qualifying in _PARTS:
        if any(name in options for name in stating):
            parts.append(
                (kind, Spec(**{name: options[name] for name in stating + qualifying if name in options}))
            )
    return [(kind, parsed_spec(str(spec))) for kind, spec in parts]


class Diagnosis:
    """Collects the failures of real values, binding names as it goes."""

    def __init__(self, scope: Scope, failures: list[Failure]) -> None:
        self.scope = scope
        self.failures = failures
        self._reported: dict[Keys, str] = {failure.path: failure.kind for failure in failures}
        self._unsound: set[Keys] = {
            failure.path[:n] for failure in failures for n in range(len(failure.path) + 1)
        }

    def tensor(self, slot: TensorEntry, node: Any) -> None:
        if self._reported.get(slot.path) == "coercion":
            return
        parts = pieces(node)
        if type(node) is Stack and are_alike(parts):
            # The members are copied into one tensor only if its values are to be read.
            reads = parsed_spec(slot.spec).rules is not None and current_level() >= VALUES
            whole = joined(node)[0] if reads else parts[0].stacked
            parts = [StackMember((), whole, whole)]
        for piece in parts:
            if piece.value is not None or not slot.optional:
                self._piece(slot, piece)

    def _piece(self, slot: TensorEntry, piece: StackMember) -> None:
        leading = [shape for owner, shape in slot.leading if self._reported.get(owner) != "batch_size"]
        is_tensor, *rest = _parts(slot.spec)
        broken: list[str] = []
        for kind, stated in [is_tensor, *(("batch_size", parsed_spec(shape)) for shape in leading), *rest]:
            value = piece.value if kind == "values" else piece.stacked
            try:
                self.scope = match_value(value, stated, self.scope, Origin(label_of(slot.path, piece.member)))
            except GuardError as error:
                details = vars(error).get("_bad_elements", ())
                self.failures.append(Failure(slot.path, kind, str(error), *details))
                broken.append(kind)
                if kind == "type":
                    break
            except SpecError:
                # It may follow from an earlier failure: a name left unbound, bounds for another shape.
                if not self.failures:
                    raise
        if set(broken) - {"values"}:
            self._unsound.update(slot.path[:n] for n in range(len(slot.path) + 1))

    def custom(self, path: Keys, check: CustomCheck, node: Any) -> None:
        """A check runs only on what has the keys, shapes and dtypes that it was written for."""
        for value in [] if path in self._unsound else joined(node):
            condition = None
            try:
                condition = verdict(check, value, path)
                require(condition, failed_text(check), (), Origin(label_of(path)))
            except GuardError as error:
                if condition is None:
                    details = vars(error).get("_bad_elements", ())
                    self.failures.append(Failure(path, "check", f"{label_of(path)}: {error}", *details))
                else:
                    self.failures.append(Failure(path, "check", str(error), *_false_places(condition, value)))


def verdict(check: CustomCheck, value: Any, path: Keys) -> Any:
    condition = check(value)
    found = describe(condition)
    if not (
        isinstance(condition, (bool, torch.SymBool, torch.fx.Proxy)) or (found and found.dtype == "bool")
    ):
        problem = (
            f"the check {check_name(check)} must return a bool or a bool tensor, got {value_text(condition)}"
        )
        raise SpecError(f"{label_of(path)}: {problem}")
    return condition


def check_name(check: CustomCheck) -> str:
    return getattr(check, "__name__", type(check).__name__)


def failed_text(check: CustomCheck) -> str:
    return "failed the check " + check_name(check)


def _false_places(condition: Any, value: Any) -> tuple[Any, ...]:
    if not isinstance(condition, Tensor) or condition.ndim == 0:
        return ()
    aligned = isinstance(value, Tensor) and value.shape[: condition.ndim] == condition.shape
    return _places(~condition, value if aligned else None)


def _places(broken: Tensor, shown: Tensor | None) -> tuple[Any, ...]:
    count, places = first_places(broken)
    return count, tuple(places), () if shown is None else tuple(shown[place].tolist() for place in places)
