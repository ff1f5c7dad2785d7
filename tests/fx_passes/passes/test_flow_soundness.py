"""Each pass keeps results, state and rejections on generated loops and branches, with sizes from 0 up."""

import pytest

from tools.fuzz.programs.generating import generated
from tools.fuzz.programs.judging import Trial

STAGES = ("trace", "verify", "prove_guards", "hoist_guards", "optimize", "strip_guards", "reuse_storage")


@pytest.mark.parametrize("seed", range(6))
def test_passes_keep_results_state_and_rejections(seed):
    program = generated(seed, length=6, with_topics=("guards", "shapes", "loops", "branches"))
    trial = Trial(program).run(STAGES)
    assert trial.faults == [], program.source
    assert all(trial.tally[stage, "agreed"] for stage in STAGES)
