"""Times schemas beside pandera, and visitor plans beside torch's pytree and a flat list of paths."""

import contextlib
import functools
import gc
import statistics
import time
import timeit
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pandera
import pandera.tensordict
import torch
from tensordict import TensorDict
from timing import duration, heading, race, report
from torch import nn
from torch.utils._pytree import tree_leaves, tree_leaves_with_path

import tensorlike.tensordict
from tensorlike import GuardError, Schema, Spec, TensorVisitorPlan, assert_all_finite, assert_same_structure
from tensorlike.storage import assert_no_alias

SHAPES = {"obs": (16,), "action": (), "reward": (), "done": (), "next_obs": (16,)}
DTYPES = {"action": torch.int64, "done": torch.bool}
RANGES = {"obs": (-1, 1), "action": (0, 3), "reward": (-1, 1), "next_obs": (-1, 1)}


def batch(rows: int) -> TensorDict:
    entries = {
        key: torch.rand(rows, *shape).to(DTYPES.get(key, torch.float32)) for key, shape in SHAPES.items()
    }
    return TensorDict(entries, batch_size=[rows])


def our_schema(ranges: dict[str, tuple[int, int]]) -> Schema:
    specs = {
        key: Spec(("batch", *shape), dtype=DTYPES.get(key, torch.float32)) for key, shape in SHAPES.items()
    }
    specs |= {key: specs[key].replace(low=low, high=high) for key, (low, high) in ranges.items()}
    return Schema(specs, batch_size="batch")


def pandera_style(pa: ModuleType, check: Any, ranges: dict[str, tuple[int, int]]) -> Any:
    checks = {key: check.in_range(*ends) for key, ends in ranges.items()}
    keys = {
        key: pa.Tensor(DTYPES.get(key, torch.float32), (None, *shape), checks.get(key))
        for key, shape in SHAPES.items()
    }
    return pa.TensorDictSchema(keys, batch_size=(None,))


def validation(what: str, rows: int, ranges: dict[str, tuple[int, int]]) -> None:
    data = batch(rows)
    theirs = pandera_style(pandera.tensordict, pandera.Check, ranges)
    spelt = pandera_style(tensorlike.tensordict, tensorlike.tensordict.Check, ranges)
    times = race(
        {
            "ours": functools.partial(our_schema(ranges).validate, data),
            "spelt": functools.partial(spelt.validate, data),
            "pandera": functools.partial(theirs.validate, data),
            "inplace": functools.partial(theirs.validate, data, inplace=True),
        }
    )
    report(f"`validate`, {what}", times["ours"], "pandera", times["pandera"])
    report("the same through `tensorlike.tensordict`", times["spelt"], "pandera", times["pandera"])
    report("the same", times["ours"], "pandera with `inplace=True` (no clone)", times["inplace"])


def rejection() -> None:
    data = batch(262_144 // 16)
    data["obs"] += 5

    def rejects(schema: Any) -> Callable[[], None]:
        def run() -> None:
            with contextlib.suppress(GuardError, pandera.errors.SchemaErrors):
                schema.validate(data, lazy=True)
                raise SystemExit("the bad batch was accepted")

        return run

    theirs = pandera_style(pandera.tensordict, pandera.Check, RANGES)
    times = race({"ours": rejects(our_schema(RANGES)), "pandera": rejects(theirs)}, rounds=4)
    report("reporting 262,144 bad elements", times["ours"], "pandera", times["pandera"])


def weights(leaves: int) -> dict[str, Any]:
    return {"layers": [{"weight": torch.zeros(1), "bias": torch.zeros(1)} for _ in range(leaves // 2)]}


def follow(tree: Any, paths: list[tuple[Any, ...]]) -> list[Any]:
    found = []
    for path in paths:
        node = tree
        for key in path:
            node = node[key]
        found.append(node)
    return found


def visiting() -> None:
    tree, model = weights(200), nn.Sequential(*(nn.Linear(1, 1) for _ in range(100)))
    paths = [
        tuple(getattr(k, "key", getattr(k, "idx", None)) for k in p) for p, _ in tree_leaves_with_path(tree)
    ]
    times = race(
        {
            "ours": functools.partial(TensorVisitorPlan(weights(200)).all_tensors, tree),
            "pytree": functools.partial(tree_leaves, tree),
            "paths": functools.partial(follow, tree, paths),
            "module": functools.partial(TensorVisitorPlan(model).all_tensors, model),
            "parameters": lambda: list(model.parameters()),
        }
    )
    report("`all_tensors`, 200 leaves", times["ours"], "`tree_leaves`", times["pytree"])
    report("the same", times["ours"], "a flat list of paths, unchecked", times["paths"])
    report("`all_tensors`, a module of 200 weights", times["module"], "`parameters()`", times["parameters"])


def work_on(leaves: int) -> dict[str, Callable[[], object]]:
    tree, other = weights(leaves), weights(leaves)
    plan, schema = TensorVisitorPlan(tree), Schema.infer(tree)
    return {
        "building a plan and its first read": lambda: TensorVisitorPlan(tree).all_tensors(tree),
        "`all_tensors`": lambda: plan.all_tensors(tree),
        "`map`": lambda: plan.map(tree, lambda tensor: tensor),
        "`map_tensors`": lambda: plan.map_tensors(tree, other, lambda a, b, _: None),
        "`validate`": lambda: schema.validate(tree),
        "`assert_all_finite`": lambda: assert_all_finite(tree),
        "`assert_same_structure`": lambda: assert_same_structure(tree, other),
        "`assert_no_alias`": lambda: assert_no_alias(tree, other),
    }


def growth(rounds: int = 4) -> None:
    """The time per leaf at two sizes; linear cost keeps their ratio near 1.

    A round visits 50,000 leaves at either size. It is the mean, with the garbage collector on, since a best
    round would hide the collections that a large tree brings about.
    """
    work = {leaves: work_on(leaves) for leaves in (1_000, 10_000)}
    print("\n| Per leaf | At 1,000 leaves | At 10,000 leaves | Ratio |\n|---|---|---|---|")
    for name in work[1_000]:
        timers = {
            leaves: timeit.Timer(cases[name], gc.enable, time.process_time) for leaves, cases in work.items()
        }
        for timer in timers.values():
            timer.timeit(12)  # Python tunes a function only after some calls
        times = [[timer.timeit(50_000 // leaves) for leaves, timer in timers.items()] for _ in range(rounds)]
        small, large = (statistics.mean(column) / 50_000 for column in zip(*times, strict=True))
        print(f"| {name} | {duration(small)} | {duration(large)} | {large / small:.2f} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    heading()
    validation("five keys, 32 rows", 32, {})
    validation("five keys with ranges, 4,096 rows", 4096, RANGES)
    rejection()
    visiting()
    growth()
