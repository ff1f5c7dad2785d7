"""Each planted bug is an error with the right code, and no correct file has an error or a skip."""

import pytest

from fx_passes._check.session import CheckSession
from fx_passes._check.settings import Settings
from tests.fx_passes.check.pairs import PAIRS

# These need something of their sizes that they do not state, which is worth a warning.
UNSTATED = {
    "made_for_one_split",
    "reshapes_that_are_meant",
    "split_heads",
    "stated_preconditions",
    "unstated_halving",
}

WARNED = {
    **dict.fromkeys(UNSTATED, "precondition"),
    "ensemble_axis": "result",
    "pairs_or_a_slip": "broadcast",
}


@pytest.fixture(scope="module")
def outcomes_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for pair in PAIRS:
        (folder / f"{pair.name}_correct.py").write_text(pair.correct)
        (folder / f"{pair.name}_buggy.py").write_text(pair.buggy)
    with CheckSession([str(folder)], Settings(folder)) as session:
        sources = {source.module: source for source in session.sources}
        yield lambda name: [session.check(unit) for unit in session.units_in(sources[name])]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: pair.name)
def test_pair(pair, outcomes_of):
    correct = outcomes_of(f"{pair.name}_correct")
    assert correct
    assert [outcome.skipped for outcome in correct if outcome.skipped] == []
    found = {(finding.effect, finding.kind) for outcome in correct for finding in outcome.findings}
    assert found == ({("warning", WARNED[pair.name])} if pair.name in WARNED else set())
    if pair.code:
        errors = [error for outcome in outcomes_of(f"{pair.name}_buggy") for error in outcome.errors]
        assert {error.kind for error in errors} == {pair.code}
