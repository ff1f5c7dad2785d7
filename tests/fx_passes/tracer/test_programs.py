"""A sample of `make fuzz`: on generated programs, each stage gives eager's result or says why it cannot."""

import pytest

from tools.fuzz.programs.generating import generated
from tools.fuzz.programs.judging import Trial, with_sources
from tools.fuzz.programs.planted import PLANTS
from tools.fuzz.programs.shrinking import shrunk
from tools.fuzz.programs.stages import STAGES

SEEDS = range(36)
QUICK = [name for name, stage in STAGES.items() if not stage.is_foreign]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_stage_differs_from_eager(seed):
    trial = Trial(generated(seed)).run([name for name in QUICK if STAGES[name].takes(seed)])
    assert trial.faults == [], trial.program.source
    assert trial.tally["trace", "agreed"] > 0


@pytest.mark.parametrize(
    "words", ["for", "while", "break|continue", "else", "steps|history|hidden", "random"]
)
def test_the_sample_has_loops_branches_and_state(words):
    assert any(generated(seed).uses(words) for seed in SEEDS)


@pytest.mark.parametrize(
    ("plant", "stage", "word"),
    [("tracer", "trace", "if"), ("pass", "prove_guards", "tl"), ("lowering", "lower fx", "tl")],
)
def test_a_planted_fault_is_found_and_shrunk(plant, stage, word):
    programs = (generated(seed, length=2) for seed in range(200))
    quick = (program for program in programs if program.uses(word) and not program.uses("for|while"))
    with PLANTS[plant]():
        trials = (Trial(program).run(with_sources(stage)) for program in quick)
        trial = next(each for each in trials if each.tally[stage, "wrong"])
        small, fault = shrunk(trial.program, *trial.faults)
    assert (fault.stage, fault.kind) == (stage, "wrong")
    assert len(small.forward) <= 4  # one branch, with both its sides
    assert len(small.calls) == 2
    assert Trial(small).run(with_sources(stage)).faults == []
