"""Each pass keeps results and rejections on generated graphs, with sizes from 0 up."""

import itertools
import operator
import warnings

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import fx_passes
import tensorlike as tl
from fx_passes._analysis.sizes.expressions import PYTHON, SYMPY, fold, symbol
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._passes.verify import findings
from tests.fx_passes.passes.programs import OPERATIONS, Program, generated, outcome

PASSES = (fx_passes.prove_guards, fx_passes.hoist_guards, fx_passes.optimize)
programs = st.randoms(use_true_random=True).map(generated)


def check_passes(program, traced, levels=("values",)):
    results = [transform(traced) for transform in PASSES]
    for level, arguments in itertools.product(levels, program.trials()):
        with tl.set_level(level):
            expected = outcome(traced, arguments())
            for transform, result in zip(PASSES, results, strict=True):
                assert outcome(result, arguments()) == expected, (transform, level, arguments())
    return results


def check_verify(program, traced):
    """The program runs on its example, so nothing in it must fail."""
    assert [finding for finding in findings(traced) if finding.effect == "error"] == []


def check_assumptions(program):
    """With the checks off, what the assumptions rejected is still rejected."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = fx_passes.trace(program, program.arguments())
    results = check_passes(program, traced)
    for arguments in program.trials():
        with tl.set_level("off"):
            try:
                traced(*arguments())
            except tl.GuardError:
                assert [outcome(result, arguments()) for result in results] == [None] * len(results)
            except (RuntimeError, IndexError, ValueError):
                continue


@settings(max_examples=30, phases=[Phase.generate])  # a seed does not shrink
@given(programs)
def test_passes_keep_results_and_rejections(program):
    traced = torch.fx.symbolic_trace(program)
    check_passes(program, traced, levels=("values", "metadata"))
    if not any(name == "opaque" for name, *_ in program.steps):
        check_verify(program, traced)


@settings(max_examples=10, phases=[Phase.generate])
@given(programs)
def test_passes_keep_the_assumptions_of_a_trace(program):
    check_assumptions(program)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_shape_that_an_operation_usually_gives_is_checked_unless_it_always_does(name):
    program = Program((tl.Spec("n m", dtype="f32"), tl.Spec("n m", dtype="f32")), [(name, 0, 1, None)])
    traced = fx_passes.infer_shapes(torch.fx.symbolic_trace(program))
    usual = traced.graph.output_node().args[0][2].meta["inferred"]
    axes = ["_" if "?" in str(size) else str(size).replace(" ", "") for size in usual.shape or ["..."]]
    spec = tl.Spec(" ".join(axes), dtype=usual.dtype)
    program.steps.append(("dims", 2, 2, spec))
    assert outcome(program, program.arguments()) is not None
    check_passes(program, torch.fx.symbolic_trace(program))


_NAMES = [symbol(f"n{index}") for index in (1, 2, 3)]
_sizes = st.recursive(
    st.sampled_from(_NAMES) | st.integers(-2, 4),
    lambda parts: (
        st.tuples(st.sampled_from(["Add", "Mul", "Max", "Min"]), parts, parts)
        | st.tuples(st.just("PythonMod"), st.integers(0, 3), st.tuples(st.just("Max"), parts, st.just(1)))
        | st.tuples(st.sampled_from(["FloorDiv", "PythonMod"]), parts, st.integers(1, 4))
    ),
    max_leaves=4,
)
_COMPARISONS = ["Equality", "Equality", "Unequality", "LessThan", "StrictGreaterThan"]
_conditions = st.tuples(st.sampled_from(_COMPARISONS), _sizes, _sizes)
_conditions = _conditions | st.tuples(st.just("Or"), _conditions, _conditions)


def _computed(tree, operations, leaf):
    if not isinstance(tree, tuple):
        return fold(tree, leaf)
    return operations[tree[0]](*(_computed(part, operations, leaf) for part in tree[1:]))


@settings(max_examples=150)
@given(st.lists(_conditions, max_size=3), _conditions)
def test_knowledge_decides_no_condition_wrongly(facts, question):
    known = SizeSolver(_computed(fact, SYMPY, operator.pos) for fact in facts)
    answer = known.decide(_computed(question, SYMPY, operator.pos))
    for sizes in itertools.product(range(5), repeat=3) if answer is not None else ():
        at = dict(zip(_NAMES, sizes, strict=True)).__getitem__
        if all(_computed(fact, PYTHON, at) for fact in facts):
            assert _computed(question, PYTHON, at) == answer, sizes
