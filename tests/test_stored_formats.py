"""What a release saved opens whole in every later one. Never regenerate these files: add new ones."""

import io
import pickle
import pkgutil
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import fx, nn

import fx_passes
import tensorlike as tl
from tensorlike import GuardError
from tensorlike.tensordict.errors import SchemaError
from tests.fixtures import belongings, deployed
from tests.fixtures.agent import Agent, Trainer, good
from tests.fixtures.learner import Actor, Learner
from tests.fixtures.wanderer import Wanderer

FIXTURES = Path(__file__).parent / "fixtures"
STORED_NAMES = (FIXTURES / "stored_names.txt").read_text().split()
MODELS = {"stock": Trainer, "traced": Trainer, "optimized": Agent, "reused": Agent}


def loaded(name, version=1):
    return torch.load(FIXTURES / f"{name}_v{version}.pt", weights_only=False)


@pytest.mark.parametrize(("name", "model"), MODELS.items())
@torch.no_grad()
def test_a_saved_module_computes_and_rejects_as_its_source_does(name, model):
    module = loaded(name)
    state, limit, *extras = good(5)[: 3 if model is Trainer else 2]
    torch.testing.assert_close(module(state, limit, *extras), model()(state, limit, *extras))
    for bad, error, words in [
        (state[:, :2], GuardError, r"state: expected \[batch, 3\]"),
        (state.double(), GuardError, "state: expected dtype f32"),
        (state / 0, GuardError, "state: expected finite"),
        (state * 6, ValueError, "too large"),
        (-state, GuardError, "no signal"),
        (torch.ones(9, 3), GuardError, "9 rows"),
    ]:
        with pytest.raises(error, match=rf"(?s){words}.*agent\.py:\d+"):
            module(bad, limit, *extras)
    assert {guard.file for guard in fx_passes.list_guards(module)} <= {"agent.py", ""}


@pytest.mark.parametrize("name", ["stock", "traced"])
def test_guards_on_trees_and_storage(name):
    state, limit, extras = good()
    for arguments, words in [
        ((state, limit, {"bonus": -extras["bonus"]}), "bonus: expected values"),
        ((state, limit, {"bonus": extras["bonus"] / 0}), "expected finite"),
        ((state, state[0, 0], extras), "storage"),
    ]:
        with pytest.raises(GuardError, match=words):
            loaded(name)(*arguments)


def test_modes_and_premises():
    torch.testing.assert_close(loaded("traced").eval()(*good()), Trainer().eval()(*good()))
    with torch.autocast("cpu"), pytest.raises(GuardError, match="no autocast"):
        loaded("optimized")(*good()[:2])
    with pytest.raises(GuardError, match="grad"):
        loaded("reused")(*good()[:2])


def test_a_saved_module_reads_and_stores_its_python_state():
    module, model, state = loaded("traced", 2), Learner(), torch.arange(6.0).view(2, 3)
    for temperature in (0.5, 3.0):
        module.config.temperature = model.config.temperature = temperature
        torch.testing.assert_close(module(state), model(state))
    assert (module.steps, module.log, module.frozen.training) == (2, model.log, False)
    module.config.is_greedy = True
    with pytest.raises(GuardError, match="is_greedy is False"):
        module(state)


@pytest.mark.parametrize("name", ["optimized", "stock", "lowered"])
def test_a_saved_result_of_a_pass_computes_and_rejects(name):
    module, state = loaded(name, 2), torch.arange(6.0).view(2, 3)
    torch.testing.assert_close(module(state), Actor()(state))
    with pytest.raises((GuardError, AssertionError), match=r"expected \[batch, 3\]"):
        module(state.T)


@pytest.mark.parametrize("name", ["optimized", "stock"])
def test_a_saved_proof_still_expires(name):
    module = loaded(name, 2)
    module.linear = torch.nn.Linear(3, 7)
    with pytest.raises(GuardError, match="a proof has expired"):
        module(torch.ones(2, 3))


def test_a_saved_module_with_loops_branches_and_draws():
    results = []
    for module in (loaded("paths", 2), Wanderer()):
        random.seed(0)
        steps = torch.arange(18.0).view(6, 3)
        results.append([module(steps), module(steps[:1], steps[1]), module(steps[:4]), module.visited])
    torch.testing.assert_close(*results)


def test_an_exported_program():
    module = torch.export.load(FIXTURES / "exported_v1.pt2").module()
    state, limit, _ = good(5)
    torch.testing.assert_close(module(state, limit), Agent()(state, limit))
    for bad, words in [(state / 0, "expected finite"), (-state, "no signal")]:
        with pytest.raises(GuardError, match=words):
            module(bad, limit)


def test_an_exported_graph_of_operators():
    program = torch.export.load(FIXTURES / "operators_v1.pt2")
    torch.testing.assert_close(program.module()(torch.ones(5, 3)), torch.full((5, 3), 2.0))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.tensorlike.check_metadata.default)
    with pytest.raises(GuardError, match=r"(?s)x: expected \[batch, 3\].*belongings\.py"):
        node.target([torch.ones(5, 4)], *node.args[1:])


def test_a_saved_lowered_module():
    module, (chances, taken) = loaded("lowered"), deployed.good(5)
    torch.testing.assert_close(module(chances, taken), deployed.Chooser()(chances, taken))
    with pytest.raises(AssertionError, match="chances"):
        module(chances * 2, taken)


def test_saved_references_and_findings():
    saved = loaded("references")
    assert saved["names"] == {
        name: getattr(tl, name, None) or getattr(fx_passes, name) for name in saved["names"]
    }
    assert len(saved["names"]) > 40
    assert saved["inferred"].shape == ("batch", 3)
    assert [guard.description.partition(": ")[2] for guard in saved["guards"]] == ["[batch 3]"]


@pytest.fixture
def stored():
    return loaded("belongings")


def test_saved_values_equal_those_made_today(stored):
    today = belongings.objects()
    for name in ("spec", "schema", "guards"):
        assert stored[name] == today[name]
    assert [failure[:2] for failure in stored["failures"]] == [failure[:2] for failure in today["failures"]]
    for name in ("adapter", "guard error", "spec error", "pandera errors"):
        assert type(stored[name]) is type(today[name])
    assert stored["pandera errors"].error_counts == today["pandera errors"].error_counts
    assert stored["dims"]["batch"] == 4
    torch.testing.assert_close(stored["owned"].tensor, torch.ones(2))


def test_saved_plans(stored):
    doubled = belongings.doubled(belongings.tree())
    torch.testing.assert_close(stored["plan"].map(belongings.tree(), lambda tensor: tensor * 2), doubled)
    torch.testing.assert_close(stored["plan graph"](belongings.tree()), doubled)
    assert stored["plan of a module"].keys_ending("weight", owner=nn.Linear) == [True, False, False, False]
    assert stored["plan of a module"].first_index("1") == 2
    with pytest.raises(GuardError, match="missing"):
        stored["plan graph"]({"a": torch.ones(2)})


def test_saved_schemas(stored):
    assert stored["coercing graph"]({"action": torch.tensor([2.0])}).dtype == torch.int64
    with pytest.raises(GuardError, match="action"):
        stored["coercing graph"]({"action": torch.tensor([2.5])})
    schema = stored["pandera schema"]
    assert schema.validate(TensorDict({"chance": torch.tensor([0.5])}, batch_size=[1]))["chance"] == 0.5
    with pytest.raises(SchemaError, match="too sure"):
        schema.validate(TensorDict({"chance": torch.tensor([0.95])}, batch_size=[1]))


@pytest.mark.parametrize("name", ["counter", "proved"])
def test_a_saved_write_to_a_buffer_outlives_dead_code_elimination(stored, name):
    module = stored[name]
    module.graph.eliminate_dead_code()
    module.recompile()
    module(torch.ones(2, 3))
    assert module.total == 6


@pytest.mark.parametrize("name", STORED_NAMES)
def test_a_stored_name_leads_to_what_is_saved_under_it(name):
    found = pkgutil.resolve_name(name)
    assert f"{found.__module__}:{found.__qualname__}" == name


def names_in(data):
    """What a pickle takes from us, spelt as in FX's code, which is one of the places where it may stand."""
    names = {name.decode() for name in re.findall(rb"(\w+)\(", data)}

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}".replace(".", "_"))
            return super().find_class(module, name)

    Reader(io.BytesIO(data)).load()
    return {name for name in names if name.startswith(("tensorlike_", "fx_passes_"))}


def test_new_files_hold_only_stored_names():
    chooser = fx_passes.trace(deployed.Chooser(), deployed.good())
    saved = [
        *belongings.objects().values(),
        fx.symbolic_trace(Trainer()),
        fx_passes.trace(Learner(), (torch.ones(2, 3),)),
        fx_passes.trace(Wanderer(), (torch.ones(2, 3),), also=[(torch.ones(2, 3), torch.ones(3))]),
        fx_passes.optimize(fx.symbolic_trace(Agent())),
        *(getattr(package, name) for package in (tl, fx_passes) for name in package.__all__),
        *(fx_passes.lower_guards(chooser, target=target) for target in ("script", "export")),
        fx_passes.reuse_storage(fx_passes.trace(Agent().eval(), good()[:2])),
    ]
    names = names_in(pickle.dumps(saved))
    assert len(names) > 40
    assert names - {re.sub(r"\W", "_", name) for name in STORED_NAMES} == set()


@pytest.mark.parametrize("name", ["_layout:read", "_owned:OwnedTensor", "_tree_guards:all_finite"])
def test_a_path_without_a_file_needs_no_import_beforehand(name):
    program = f"import pkgutil; print(pkgutil.resolve_name('tensorlike.{name}').__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == name.split(":")[1]


def test_loading_needs_no_import_beforehand():
    program = "import sys, torch; [torch.load(path, weights_only=False) for path in sys.argv[1:]]"
    assert subprocess.run([sys.executable, "-c", program, *FIXTURES.glob("*.pt")]).returncode == 0
