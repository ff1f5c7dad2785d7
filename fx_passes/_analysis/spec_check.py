"""Judges a guard by what is known before it, and then takes in what it says."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fx_passes._analysis.implication import implies_device, implies_rules, implies_shape
from fx_passes._analysis.shape_match import UNSURE, Names, ShapeMatch, VariadicSizes, size_of
from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import Condition, InexpressibleError, Size, symbols_in
from fx_passes._analysis.sizes.facts import Dtypes, Kind, TensorFacts
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Source, Symbols
from fx_passes._graph.guards import names_mentioned
from tensorlike._internal import (
    ANY_SHAPE,
    NAME,
    SIZE,
    Axis,
    Origin,
    ParsedSpec,
    Pattern,
    Shape,
    parsed_spec,
    patterns,
    sizes_text,
    torch_dtypes,
)

# What a user can change under a proof: the width of a float, the device, and whether a number is whole.
DTYPE, DEVICE, CATEGORY = "dtype", "device", "category"
# Autocast and `module.double()` move a dtype within one of these.
_WIDTHS: tuple[frozenset[torch.dtype], ...] = (
    frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    frozenset([torch.complex32, torch.complex64, torch.complex128]),
)


@dataclasses.dataclass
class Verdict:
    """The guard passes exactly if `conditions` and `dtypes` hold, unless it `is_open` for another reason."""

    conditions: list[Condition] = dataclasses.field(default_factory=list)
    dtypes: list[tuple[Dtypes, tuple[str, ...]]] = dataclasses.field(default_factory=list)
    is_open: bool = False
    is_repeat: bool = False
    problems: list[tuple[Origin, str]] = dataclasses.field(default_factory=list)
    reads: set[str] = dataclasses.field(default_factory=set)  # of DTYPE, DEVICE and CATEGORY

    @property
    def is_proved(self) -> bool:
        return not (self.conditions or self.dtypes or self.is_open or self.problems)


@dataclasses.dataclass
class GuardedValue:
    """A guarded value, and where it stands."""

    value: Any
    origin: Origin
    node: Node | None
    guard: Node | None
    clause: int | None  # its place in a `match`, if it has a Spec to itself there
    is_input: bool


class SpecChecker:
    """Short of a proof, an optional value counts as given. `run_lengths` guesses the axes of each `*name`."""

    def __init__(self, symbols: Symbols, proving: bool, run_lengths: Sequence[int]) -> None:
        self._symbols = symbols
        self._knowledge: SizeSolver = symbols.knowledge
        self._proving = proving
        self._run_lengths = run_lengths
        self.runs = 0

    def require(self, conditions: Sequence[Condition | None], verdict: Verdict) -> bool:
        """Whether the conditions can hold. If so, they do from now on."""
        stated = [self._knowledge.simplified(condition) for condition in conditions if condition is not None]
        if any(self._is_refuted(condition) for condition in stated):
            return False
        verdict.is_open |= len(stated) < len(conditions)
        for condition in stated:
            answer = self._knowledge.decide(condition)
            if answer is None:
                verdict.conditions.append(condition)
                self._knowledge.learn(condition)
            elif not answer:
                return False
        return True

    def _is_refuted(self, condition: Condition) -> bool:
        """Short of a proof, `2*n == n` counts as false, though an empty tensor would pass."""
        relates = isinstance(condition, sympy.Eq) and all(map(symbols_in, condition.args))
        if not self._proving and relates and SizeSolver(least=1).decide(condition) is False:
            return True
        return self._knowledge.decide(condition) is False

    def pattern(self, subject: GuardedValue, pattern: Pattern, names: Names, verdict: Verdict) -> Names:
        """The names once `subject` has met `pattern`."""
        if isinstance(pattern, str):
            return self._statement(subject, parsed_spec(pattern), names, verdict)
        verdict.is_open = True
        tag, parts = pattern[0], pattern[1:]
        if tag == patterns.OWN_NAMES:
            self.pattern(subject, parts[0], dict.fromkeys(parts[1:], UNSURE), verdict)
            return names
        children = list(self._children(subject, tag, parts))
        for child, part in children:
            names = self.pattern(child, part, names, verdict)
        return names if children else _unsure(names, pattern)

    def _children(
        self, subject: GuardedValue, tag: str, parts: Sequence[Any]
    ) -> Iterator[tuple[GuardedValue, Pattern]]:
        value = subject.value
        if tag == patterns.ALL or (tag in (patterns.OPTIONAL, patterns.IF_SET) and not self._proving):
            yield from ((dataclasses.replace(subject, clause=None), part) for part in parts)
        elif isinstance(value, TensorFacts) and tag in (patterns.FIELDS, patterns.KEYS, patterns.ITEMS):
            for key, part in enumerate(parts) if tag == patterns.ITEMS else parts:
                access, step = ("getattr", f".{key}") if tag == patterns.FIELDS else ("getitem", f"[{key!r}]")
                if part is not None:
                    origin = subject.origin.named(subject.origin.label + step)
                    yield (
                        GuardedValue(
                            value.member(access, key), origin, None, subject.guard, None, subject.is_input
                        ),
                        part,
                    )

    def _statement(self, subject: GuardedValue, spec: ParsedSpec, names: Names, verdict: Verdict) -> Names:
        facts = subject.value
        if not isinstance(facts, TensorFacts):
            if facts is not None or not spec.optional:
                verdict.problems.append((subject.origin, f"expected a tensor, got {self._text(facts)}"))
            return names
        if facts.kind < Kind.ARRAY and spec.optional and self._proving:
            verdict.is_open |= not any(self._repeats(met, spec, names) for met in facts.met)
            facts.met = (*facts.met[-7:], spec)
            return _unsure(names, spec.text)
        got, before = self._text(facts), len(verdict.problems)
        wrong = self._kind(subject, facts, spec, verdict) + self._dtype(subject, facts, spec, verdict)
        names, fits = self._shape(subject, facts, spec, names, verdict)
        if not fits:
            got = self._text(facts) if got == "unknown" else got
            wrong.append(" or ".join(self._expected(shape, names) for shape in spec.shapes))
        if wrong:
            verdict.problems.append((subject.origin, f"expected {' and '.join(wrong)}, got {got}"))
        self._device(subject, facts, spec, verdict)
        if spec.rules is not None and not any(implies_rules(met.rules, spec.rules) for met in facts.met):
            verdict.is_open = True
        if len(verdict.problems) == before and spec not in facts.met:
            facts.met = (*facts.met[-7:], spec)
        return names

    def _repeats(self, met: ParsedSpec, spec: ParsedSpec, names: Names) -> bool:
        return met._replace(text="", shapes=()) == spec._replace(text="", shapes=()) and implies_shape(
            met, spec, _bare(names)
        )

    def _text(self, value: Any) -> str:
        return str(self._symbols.inferred(value)) or "None"

    def _expected(self, shape: Shape, names: Names) -> str:
        def text(axis: Axis) -> str:
            known = names.get(axis.text if axis.kind in (NAME, SIZE) else f"*{axis.value}", UNSURE)
            if known is UNSURE or (isinstance(known, VariadicSizes) and known.exact is None):
                return axis.text
            shown = self._text(known.exact if isinstance(known, VariadicSizes) else known).strip("[]()")
            is_given = axis.text.strip("*#{}").isdecimal()
            return shown if is_given or shown == axis.text else f"{axis.text}={shown or '()'}"

        return sizes_text([text(axis) for axis in shape.axes()])

    def _kind(
        self, subject: GuardedValue, facts: TensorFacts, spec: ParsedSpec, verdict: Verdict
    ) -> list[str]:
        if spec.library not in (None, "torch"):
            verdict.is_open = True
            return [f"a {spec.library} array"] if facts.kind is Kind.TENSOR else []
        kind = Kind.ARRAY if spec.library is None else Kind.TENSOR
        if facts.kind < kind:
            verdict.is_open, facts.kind = True, kind
            if subject.guard is not None and subject.clause is not None:
                facts.voucher = subject.guard, subject.clause
        return []

    def _dtype(
        self, subject: GuardedValue, facts: TensorFacts, spec: ParsedSpec, verdict: Verdict
    ) -> list[str]:
        allowed, options = torch_dtypes(spec.dtypes), facts.dtypes.options
        if not spec.dtypes or spec.library not in (None, "torch"):
            return []
        verdict.reads.add(CATEGORY)
        if any(options & widths and not allowed >= widths for widths in _WIDTHS):
            verdict.reads.add(DTYPE)
        if not options & allowed:
            return ["dtype " + " or ".join(spec.dtypes)]
        if not options <= allowed:
            verdict.dtypes.append((facts.dtypes, spec.dtypes))
            if facts.shares_dtypes:
                facts.dtypes, facts.shares_dtypes = Dtypes(), False
            facts.dtypes.options = options & allowed
        return []

    def _device(self, subject: GuardedValue, facts: TensorFacts, spec: ParsedSpec, verdict: Verdict) -> None:
        if spec.device is None or any(implies_device(met, spec.device) for met in facts.met):
            return
        kind = spec.device.partition(":")[0]
        verdict.reads.add(DEVICE)
        verdict.is_open |= facts.device != spec.device
        if facts.device not in (None, kind):
            verdict.problems.append((subject.origin, f"expected device {spec.device}, got {facts.device}"))
        facts.device = facts.device or kind

    def _shape(
        self, subject: GuardedValue, facts: TensorFacts, spec: ParsedSpec, names: Names, verdict: Verdict
    ) -> tuple[Names, bool]:
        if spec.shapes == ANY_SHAPE:
            return names, True
        if facts.shape is None:
            verdict.is_open |= not any(implies_shape(met, spec, _bare(names)) for met in facts.met)
            facts.shape = self._invented(subject, spec, names) if spec.library in (None, "torch") else None
            if facts.shape is None:
                return _unsure(names, spec.text), True
        sizes = facts.shape
        shapes = [shape for shape in spec.shapes if shape.allows_rank(len(sizes))]
        matches = [ShapeMatch(shape, sizes, names, self._knowledge) for shape in shapes]
        if len(matches) > 1:
            answers = [{c if c is None else self._knowledge.decide(c) for c in m.conditions} for m in matches]
            possible = [index for index, answer in enumerate(answers) if False not in answer]
            if len(possible) > 1 and None in answers[possible[0]]:
                verdict.is_open = True
                return _unsure(names, spec.text), True
            shapes, matches = [shapes[i] for i in possible], [matches[i] for i in possible]
        if not matches or not self.require(matches[0].conditions, verdict):
            return _unsure(names, spec.text), False
        for index, axis in shapes[0].positions():
            if axis.kind == NAME:
                self._symbols.call_it(sizes[index], axis.text)
        return matches[0].names, True

    def _invented(self, subject: GuardedValue, spec: ParsedSpec, names: Names) -> tuple[Size, ...] | None:
        """A symbol for each axis of a tensor that nothing was known of, if the Spec fixes its rank."""
        shape = spec.shapes[0]
        if len(spec.shapes) > 1:
            if any(other.variadic is not None or len(other.head) != len(shape.head) for other in spec.shapes):
                return None
            shape = Shape(tuple(Axis("_", "any") for _ in shape.head))

        def new(axis: int, name: str | None, run: tuple[int, int] | None = None) -> Size:
            return self._symbols.new(
                Source(subject.node, subject.guard, subject.origin.label, axis, run)
                if subject.is_input
                else None,
                name,
            )

        def single(axis: Axis, position: int) -> Size:
            try:
                if axis.kind in (NAME, SIZE) and not axis.broadcasts:
                    return size_of(axis.value, names)
            except InexpressibleError:
                pass
            is_named = axis.kind == NAME or (axis.text.startswith("{") and not axis.text[1].isdecimal())
            return new(position, axis.text if is_named else None)

        head = [single(axis, position) for position, axis in enumerate(shape.head)]
        if shape.variadic is not None:
            known = names.get(f"*{shape.variadic.value}")
            if isinstance(known, VariadicSizes) and known.exact is not None and not shape.variadic.broadcasts:
                head += known.exact
            elif (
                not self._run_lengths
                or not subject.is_input
                or not (shape.head or shape.tail or known is None)
            ):
                return None
            else:
                length = self._run_lengths[min(self.runs, len(self._run_lengths) - 1)]
                self.runs += 1
                head += [new(len(head) + i, shape.variadic.text, (i, length)) for i in range(length)]
        return tuple(head + [single(axis, position) for position, axis in enumerate(shape.tail, len(head))])


def _bare(names: Names) -> set[str]:
    return {name.strip("*{}") for name in names}


def _unsure(names: Names, pattern: Pattern) -> Names:
    """`names` after a pattern of which we cannot tell what it bound."""
    unsure = {key: UNSURE for name in names_mentioned(pattern) for key in (name, "*" + name)}
    kept = {
        key: size
        for key, size in names.items()
        if not (isinstance(size, VariadicSizes) and size.exact is None and key in unsure)
    }
    return {**{key: UNSURE for key in unsure if "{" not in key or key in names}, **kept}
