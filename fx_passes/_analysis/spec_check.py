"""Holds what is known of a value against a Spec or a pattern, and then learns what that says of it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from fx_passes._analysis.gradients import Gradients
from fx_passes._analysis.implication import implies_device, implies_rules, implies_shape
from fx_passes._analysis.shape_match import BoundSizes, ShapeMatch, VariadicSizes, size_of
from fx_passes._analysis.sizes.algebra import Eq
from fx_passes._analysis.sizes.expressions import Condition, InexpressibleError, Size, symbols_in
from fx_passes._analysis.sizes.facts import Dtypes, KnownType, TensorFacts
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Source, Symbols
from tensorlike._internal import Axis, Origin, ParsedPattern, ParsedSpec, Pattern, Shape

# What a user can change under a proof: the width of a float, the device, and whether a number is whole.
DTYPE, DEVICE, CATEGORY = "dtype", "device", "category"
# Autocast and `module.double()` move a dtype within one of these.
_WIDTHS: tuple[frozenset[torch.dtype], ...] = (
    frozenset([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    frozenset([torch.complex32, torch.complex64, torch.complex128]),
)


@dataclasses.dataclass
class Verdict:
    """What one guard needs: it passes just if `conditions` and `dtypes` hold, unless it `is_open`."""

    conditions: list[Condition] = dataclasses.field(default_factory=list)
    dtypes: list[tuple[Dtypes, tuple[str, ...]]] = dataclasses.field(default_factory=list)
    is_open: bool = False  # it needs something that cannot be stated
    is_repeat: bool = False  # an earlier guard has made the same claim
    problems: list[tuple[Origin, str]] = dataclasses.field(default_factory=list)
    reads: set[str] = dataclasses.field(default_factory=set)  # of DTYPE, DEVICE and CATEGORY

    @property
    def is_proved(self) -> bool:
        return not (self.conditions or self.dtypes or self.is_open or self.problems)


@dataclasses.dataclass
class GuardedValue:
    """What is known of a value that a guard looks at, where it stands, and the verdict of that guard."""

    value: object
    verdict: Verdict
    origin: Origin
    node: Node | None
    guard: Node | None
    clause: int | None  # its place in a `match`, if it has a Spec to itself there
    is_input: bool
    gradients: Gradients | None = None

    def has_gradient(self, requires_grad: bool) -> bool:
        """Whether it surely requires grad, or surely is detached."""
        gradients, guard, node = self.gradients, self.guard, self.node
        if gradients is None or guard is None or node is None or self.clause is None:
            return False
        return gradients.holds(guard, node, requires_grad)

    def reject(self, problem: str) -> None:
        self.verdict.problems.append((self.origin, problem))


class SpecChecker:
    """Checks the values of one analysis. Short of a proof, an optional value counts as given.

    `run_lengths` guesses how many axes each `*name` of the inputs has, and `runs` counts the guesses made.
    """

    def __init__(self, symbols: Symbols, proving: bool, run_lengths: Sequence[int]) -> None:
        self.symbols = symbols
        self._proving = proving
        self._run_lengths = run_lengths
        self.runs = 0

    @property
    def _solver(self) -> SizeSolver:
        return self.symbols.solver

    def require(self, conditions: Sequence[Condition | None], verdict: Verdict) -> bool:
        """Whether the conditions can hold. If so, they do from now on."""
        stated = [self._solver.simplified(condition) for condition in conditions if condition is not None]
        if any(self._is_refuted(condition) for condition in stated):
            return False
        verdict.is_open |= len(stated) < len(conditions)
        for condition in stated:
            answer = self._solver.decide(condition)
            if answer is None:
                verdict.conditions.append(condition)
                self._solver.learn(condition)
            elif not answer:
                return False
        return True

    def _is_refuted(self, condition: Condition) -> bool:
        """Whether it must be false. Short of a proof `2*n == n` is, though an empty tensor would pass."""
        relates = isinstance(condition, Eq) and all(map(symbols_in, condition.args))
        if not self._proving and relates and SizeSolver(least=1).decide(condition) is False:
            return True
        return self._solver.decide(condition) is False

    def check(self, guarded: GuardedValue, pattern: Pattern, names: BoundSizes) -> BoundSizes:
        """Adds to the verdict, and returns the names once the value has met `pattern`."""
        parsed = ParsedPattern(pattern)
        if (spec := parsed.spec) is not None:
            return self._spec(guarded, spec, names)
        guarded.verdict.is_open = True
        if parsed.form == "own names":
            self.check(guarded, parsed.children()[0].pattern, dict.fromkeys(parsed.words))
            return names
        children = list(self._children(guarded, parsed))
        for child, part in children:
            names = self.check(child, part, names)
        return names if children else _unsure(names, pattern)

    def _children(
        self, guarded: GuardedValue, parsed: ParsedPattern
    ) -> Iterator[tuple[GuardedValue, Pattern]]:
        value, origin, whole = guarded.value, guarded.origin, dataclasses.replace(guarded, clause=None)
        for key, step, part in parsed.children():
            if parsed.form == "all" or (parsed.form == "optional" and not self._proving):
                yield whole, part
            elif isinstance(value, TensorFacts) and parsed.form in ("fields", "keys", "items"):
                member = value.member("getattr" if parsed.form == "fields" else "getitem", key)
                inner = origin.named(origin.label + step)
                yield dataclasses.replace(whole, value=member, origin=inner, node=None), part

    def _spec(self, guarded: GuardedValue, spec: ParsedSpec, names: BoundSizes) -> BoundSizes:
        facts, verdict = guarded.value, guarded.verdict
        if not isinstance(facts, TensorFacts):
            if facts is not None or not spec.optional:
                guarded.reject(f"expected a tensor, got {self.text(facts)}")
            return names
        is_unsure = facts.kind < KnownType.ARRAY and spec.optional and self._proving
        if spec.requires_grad is not None:  # what a tensor has met says nothing of its gradient later on
            verdict.is_open |= not guarded.has_gradient(spec.requires_grad)
            spec = spec._replace(requires_grad=None)
        if is_unsure:
            verdict.is_open |= not any(self._repeats(met, spec, names) for met in facts.met)
            facts.met = (*facts.met[-7:], spec)
            return _unsure(names, spec.text)
        got, before = self.text(facts), len(verdict.problems)
        wrong = self._kind(guarded, facts, spec) + self._dtype(facts, spec, verdict)
        names, fits = self._shape(guarded, facts, spec, names)
        if not fits:
            got = self.text(facts) if got == "unknown" else got
            wrong.append(" or ".join(self._expected(shape, names) for shape in spec.shapes))
        if wrong:
            guarded.reject(f"expected {' and '.join(wrong)}, got {got}")
        self._device(guarded, facts, spec)
        if spec.rules is not None and not any(implies_rules(met.rules, spec.rules) for met in facts.met):
            verdict.is_open = True
        if len(verdict.problems) == before and spec not in facts.met:
            facts.met = (*facts.met[-7:], spec)
        return names

    def _repeats(self, met: ParsedSpec, spec: ParsedSpec, names: BoundSizes) -> bool:
        is_alike = met._replace(text="", shapes=()) == spec._replace(text="", shapes=())
        return is_alike and spec.index_axis() is None and implies_shape(met, spec, _bare(names))

    def text(self, value: object) -> str:
        return str(self.symbols.inferred(value)) or "None"

    def _expected(self, shape: Shape, names: BoundSizes) -> str:
        def word(axis: Axis) -> str:
            known = names.get(axis.text if axis.kind in ("name", "size") else f"*{axis.value}")
            if known is None or (isinstance(known, VariadicSizes) and known.exact is None):
                return axis.text
            shown = self.text(known.exact if isinstance(known, VariadicSizes) else known).strip("[]()")
            is_given = axis.text.strip("*#{}").isdecimal()
            return shown if is_given or shown == axis.text else f"{axis.text}={shown or '()'}"

        return shape.text(word)

    def _kind(self, guarded: GuardedValue, facts: TensorFacts, spec: ParsedSpec) -> list[str]:
        if spec.library not in (None, "torch"):
            guarded.verdict.is_open = True
            return [f"a {spec.library} array"] if facts.kind is KnownType.TENSOR else []
        kind = KnownType.ARRAY if spec.library is None else KnownType.TENSOR
        if facts.kind < kind:
            guarded.verdict.is_open, facts.kind = True, kind
            if guarded.guard is not None and guarded.clause is not None:
                facts.guarded_by = guarded.guard, guarded.clause
        return []

    def _dtype(self, facts: TensorFacts, spec: ParsedSpec, verdict: Verdict) -> list[str]:
        allowed, options = spec.torch_dtypes(), facts.dtypes.options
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

    def _device(self, guarded: GuardedValue, facts: TensorFacts, spec: ParsedSpec) -> None:
        if spec.device is None or any(implies_device(met, spec) for met in facts.met):
            return
        kind = spec.device.partition(":")[0]
        guarded.verdict.reads.add(DEVICE)
        guarded.verdict.is_open |= facts.device != spec.device
        if facts.device not in (None, kind):
            guarded.reject(f"expected device {spec.device}, got {facts.device}")
        facts.device = facts.device or kind

    def _shape(
        self, guarded: GuardedValue, facts: TensorFacts, spec: ParsedSpec, names: BoundSizes
    ) -> tuple[BoundSizes, bool]:
        """The names afterwards, and whether the shape can fit."""
        verdict = guarded.verdict
        if not spec.says_shape():
            return names, True
        if facts.shape is None:
            verdict.is_open |= not any(implies_shape(met, spec, _bare(names)) for met in facts.met)
            facts.shape = self._invented(guarded, spec, names) if spec.library in (None, "torch") else None
            if facts.shape is None:
                return _unsure(names, spec.text), True
        sizes = facts.shape
        shapes = [shape for shape in spec.shapes if shape.allows_rank(len(sizes))]
        matches = [ShapeMatch(shape, sizes, names, self._solver) for shape in shapes]
        if len(matches) > 1:
            answers = [{c if c is None else self._solver.decide(c) for c in m.conditions} for m in matches]
            possible = [index for index, answer in enumerate(answers) if False not in answer]
            if len(possible) > 1 and None in answers[possible[0]]:
                verdict.is_open = True
                return _unsure(names, spec.text), True
            shapes, matches = [shapes[i] for i in possible], [matches[i] for i in possible]
        if not matches or not self.require(matches[0].conditions, verdict):
            return _unsure(names, spec.text), False
        for index, axis in shapes[0].positions():
            if axis.kind == "name":
                self.symbols.give_name(sizes[index], axis.text)
        return matches[0].names, True

    def _invented(
        self, guarded: GuardedValue, spec: ParsedSpec, names: BoundSizes
    ) -> tuple[Size, ...] | None:
        """A symbol for each axis of a tensor that nothing was known of, if the Spec fixes its rank."""
        shape = spec.shapes[0]
        if len(spec.shapes) > 1:
            if any(other.variadic is not None or len(other.head) != len(shape.head) for other in spec.shapes):
                return None
            shape = Shape(tuple(Axis("_", "any") for _ in shape.head))

        def new(axis: int, name: str | None, run: tuple[int, int] | None = None) -> Size:
            source = Source(guarded.node, guarded.guard, guarded.origin.label, axis, run)
            return self.symbols.new(source if guarded.is_input else None, name)

        def single(axis: Axis, position: int) -> Size:
            if axis.kind in ("name", "size") and not axis.broadcasts:
                with contextlib.suppress(InexpressibleError):
                    return size_of(axis, names)
            is_named = axis.kind == "name" or (axis.text.startswith("{") and not axis.text[1].isdecimal())
            return new(position, axis.text if is_named else None)

        head = [single(axis, position) for position, axis in enumerate(shape.head)]
        if shape.variadic is not None:
            known = names.get(key := f"*{shape.variadic.value}")
            may_guess = guarded.is_input and (shape.head or shape.tail or key not in names)
            if isinstance(known, VariadicSizes) and known.exact is not None and not shape.variadic.broadcasts:
                head += known.exact
            elif not (may_guess and self._run_lengths):
                return None
            else:
                length = self._run_lengths[min(self.runs, len(self._run_lengths) - 1)]
                self.runs += 1
                head += [new(len(head) + i, shape.variadic.text, (i, length)) for i in range(length)]
        return tuple(head + [single(axis, position) for position, axis in enumerate(shape.tail, len(head))])


def _bare(names: BoundSizes) -> set[str]:
    return {name.strip("*{}") for name in names}


def _unsure(names: BoundSizes, pattern: Pattern) -> BoundSizes:
    """`names` after a pattern of which we cannot tell what it bound."""
    unsure = {key for name in ParsedPattern(pattern).names() for key in (name, "*" + name)}
    loose = {k for k in unsure if isinstance(sizes := names.get(k), VariadicSizes) and sizes.exact is None}
    return {**dict.fromkeys(key for key in unsure if "{" not in key), **names, **dict.fromkeys(loose)}
