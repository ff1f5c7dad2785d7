"""What holds on the path that the analysis is on, and what the tests of branches say."""

import dataclasses
import enum
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from fx_passes._analysis.model_values import ProofReliance
from fx_passes._analysis.sizes.algebra import Boolean, Ne, Not, Symbol
from fx_passes._analysis.sizes.expressions import Condition, is_size, plain
from fx_passes._analysis.sizes.facts import KnownType, Rows, TensorFacts, leaves
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.spec_check import GuardedValue, SpecChecker, Verdict
from fx_passes._graph.blocks import Control
from fx_passes._runtime.control_flow import meets
from tensorlike._internal import Origin


class Way(enum.Enum):
    TRUE = "true"  # of a loop: it has a round
    FALSE = "false"
    FIRST = "the first round"
    SECOND = "the second round"
    LATER = "the later rounds"


class Step(NamedTuple):
    """One turn of a path. It is taken just if `condition` holds; None if sizes cannot say when."""

    control: Control
    way: Way
    condition: Condition | None
    counter: Symbol | None = None  # the index of a loop


class Question(NamedTuple):
    """A test that sizes do not decide. Tests with equal keys have the same answer."""

    key: tuple[object, ...]  # what is asked, the identity of the value, and maybe a Spec
    is_negated: bool = False


_IS_TRUE, _IS_NONE, _MEETS = "is true", "is None", "meets"


@dataclasses.dataclass
class Knowledge:
    """All that a side or a round may learn, and that does not hold beyond it."""

    solver: SizeSolver
    passed: set[object] = dataclasses.field(default_factory=set)  # the claims of earlier guards
    identities: dict[object, object] = dataclasses.field(default_factory=dict)  # of earlier calls' results
    answers: dict[object, bool] = dataclasses.field(default_factory=dict)  # by a Question's key
    path: tuple[Step, ...] = ()
    has_failed: bool = False
    is_untraced: bool = False  # an assumption has failed, so no call gets further on this path

    def forked(self) -> "Knowledge":
        known = set(self.passed), dict(self.identities), dict(self.answers)
        return Knowledge(self.solver.forked(), *known, self.path, is_untraced=self.is_untraced)

    @property
    def is_certain(self) -> bool:
        """Whether every call takes this path."""
        return all(step.condition is True for step in self.path)


class Tests:
    """Decides the tests of branches where it can, and learns from an answer."""

    def __init__(self, checker: SpecChecker, proving: bool) -> None:
        self._checker = checker
        self._proving = proving
        self._questions: dict[object, Question] = {}  # by the identity of a test's result

    def of(self, value: object, known: Knowledge) -> Condition | Question:
        """The truth of a value."""
        if isinstance(value, TensorFacts):
            question = self._questions.get(value.identity) or Question((_IS_TRUE, value.identity))
            return self._answered(question, known)
        value = value.length if isinstance(value, Rows) else value
        if value is None or isinstance(value, (bool, float, str)):
            return bool(value)
        condition = plain(Ne(value, 0)) if is_size(value) else value
        if not isinstance(condition, (bool, Boolean)):
            return Question((_IS_TRUE, object()))
        answer = known.solver.decide(condition)
        return condition if answer is None else answer

    def _answered(self, question: Question, known: Knowledge) -> bool | Question:
        answer = known.answers.get(question.key)
        return question if answer is None else answer != question.is_negated

    def value_of(
        self, node: Node, args: Sequence[object], known: Knowledge, reliance: ProofReliance
    ) -> object:
        """What `not`, `bool`, `is None` or `meets` gives; None for any other node."""
        found: Condition | Question
        if node.target in (bool, operator.truth, operator.not_) and args and isinstance(args[0], TensorFacts):
            found = self.of(args[0], known)
        elif node.target in (operator.is_, operator.is_not) and args[1] is None:
            found = self._is_none(args[0], known)
        elif node.target is meets:
            found = self._meets(args[0], args[1] if len(args) > 1 else None, known, reliance)
        else:
            return None
        found = negated(found) if node.target in (operator.not_, operator.is_not) else found
        if not isinstance(found, Question):
            return found
        result = TensorFacts(KnownType.NOT_NONE)
        self._questions[result.identity] = found
        return result

    def _is_none(self, value: object, known: Knowledge) -> bool | Question:
        if not isinstance(value, TensorFacts):
            return value is None
        if value.kind >= KnownType.NOT_NONE and not self._is_taken_as_given(value):
            return False
        return self._answered(Question((_IS_NONE, value.identity)), known)

    def _is_taken_as_given(self, value: TensorFacts) -> bool:
        return not self._proving and any(spec.optional for spec in value.met)

    def _meets(
        self, value: object, spec: object, known: Knowledge, reliance: ProofReliance
    ) -> Condition | Question:
        if not isinstance(value, TensorFacts):
            return False
        question = self._answered(Question((_MEETS, value.identity, spec)), known)
        if value.kind is not KnownType.TENSOR or self._is_taken_as_given(value):
            return question
        symbols = self._checker.symbols
        with symbols.using(known.solver.forked()):
            verdict = self._held_against(dataclasses.replace(value, shares_dtypes=True), spec)
        reliance.reads |= verdict.reads
        return False if verdict.problems else verdict.is_proved or question

    def _held_against(self, facts: TensorFacts, spec: object) -> Verdict:
        verdict = Verdict()
        if isinstance(spec, str):
            self._checker.check(GuardedValue(facts, verdict, Origin(), None, None, None, False), spec, {})
        return verdict

    def learn(self, test: Condition | Question, known: Knowledge, values: object = ()) -> None:
        """Takes a test to be true. That may tell more of one of the `values`."""
        if not isinstance(test, Question):
            known.solver.learn(test)
            return
        answer = known.answers[test.key] = not test.is_negated
        asked, identity, *spec = test.key
        for facts in leaves(values):
            if isinstance(facts, TensorFacts) and facts.identity is identity:
                if asked == _MEETS and answer:
                    facts.kind = KnownType.TENSOR
                    self._held_against(facts, *spec)
                elif asked == _IS_NONE and not answer:
                    facts.kind = max(facts.kind, KnownType.NOT_NONE)


def negated(test: Condition | Question) -> Condition | Question:
    if isinstance(test, Question):
        return test._replace(is_negated=not test.is_negated)
    return not test if isinstance(test, bool) else Not(test)
