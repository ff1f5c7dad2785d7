"""The cost of eager guards, beside hand-written checks, Pearl's guard and jaxtyping."""

import compileall
import itertools
import statistics
import subprocess
import sys
from typing import Annotated, Any

import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped
from timing import duration, heading, race, report
from torch import Tensor

import tensorlike as tl
from tensorlike import Spec


def two_isinstance_calls(something: object) -> Any:
    """What Pearl's `assert_is_tensor_like` does."""
    assert isinstance(something, torch.Tensor) or isinstance(something, torch.fx.Proxy)  # noqa: SIM101 - as Pearl
    return something


def shape_by_hand(x: Tensor, width: int) -> Tensor:
    if x.ndim != 2 or x.shape[1] != width:
        raise ValueError(f"expected [batch, {width}], got {x.shape}")
    return x


def shared_sizes_by_hand(state: Tensor, action: Tensor, reward: Tensor) -> None:
    if state.ndim != 2 or state.shape[1] != 8:
        raise ValueError(f"state has shape {state.shape}")
    batch = state.shape[0]
    if action.ndim != 2 or action.shape[0] != batch:
        raise ValueError(f"action has shape {action.shape}")
    if reward.ndim != 1 or reward.shape[0] != batch:
        raise ValueError(f"reward has shape {reward.shape}")


def shared_sizes(state: Tensor, action: Tensor, reward: Tensor) -> None:
    dims = tl.Dims()
    dims.check(state, "batch 8")
    dims.check(action, "batch actions")
    dims.check(reward, "batch")


@tl.checked
def annotated(
    state: Annotated[Tensor, Spec("batch 8", dtype="floating")],
    action: Annotated[Tensor, Spec("batch actions", dtype="floating")],
    reward: Annotated[Tensor, Spec("batch", dtype="floating")],
) -> None:
    pass


@jaxtyped(typechecker=beartype)
def jaxtyping_annotated(
    state: Float[Tensor, "batch 8"], action: Float[Tensor, "batch actions"], reward: Float[Tensor, "batch"]
) -> None:
    pass


@jaxtyped(typechecker=beartype)
def jaxtyping_without_result(  # noqa: ANN201 - with a result, jaxtyping checks the arguments twice
    state: Float[Tensor, "batch 8"], action: Float[Tensor, "batch actions"], reward: Float[Tensor, "batch"]
):
    pass


def empty(state: Tensor, action: Tensor, reward: Tensor) -> None:
    pass


def only_reading(state: Tensor, action: Tensor, reward: Tensor) -> None:
    """The floor of any decorator in Python: it reads the shapes and dtypes, compares nothing, and calls."""
    state.shape, state.dtype, action.shape, action.dtype, reward.shape, reward.dtype  # noqa: B018
    empty(state, action, reward)


def import_seconds() -> float:
    """Importing torch leaves a full collection of its objects due, which is not ours to count."""
    compileall.compile_dir(tl.__path__[0], quiet=1)  # as an installation does
    program = "import gc, time, torch; gc.collect(); start = time.perf_counter(); import tensorlike; "
    program += "print(time.perf_counter() - start)"
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(5)
    )


SHAPE = 'assert_shape(x, "batch 8")'
WITHOUT_RESULT = "jaxtyping_without_result(x, action, reward)"
CASES = [
    ("`assert_is_tensor_like`", "assert_is_tensor_like(x)", "Pearl's", "two_isinstance_calls(x)"),
    ("`assert_shape`", SHAPE, "by hand", "shape_by_hand(x, 8)"),
    ("`assert_shape`, Parameter", 'assert_shape(p, "batch 8")', "by hand", "shape_by_hand(p, 8)"),
    ("`assert_shape`, tuple", 'assert_shape(x, ("batch", n))', "by hand", "shape_by_hand(x, n)"),
    (
        "`assert_shape`, 500 sizes in turn",
        'assert_shape(next(some), "some 8")',
        "by hand",
        "shape_by_hand(next(some), 8)",
    ),
    (
        "`assert_shape`, sizes never met",
        'assert_shape(next(new), "new 8")',
        "by hand",
        "shape_by_hand(next(some), 8)",
    ),
    ("`assert_shape`", SHAPE, "jaxtyping `isinstance`", "isinstance(x, Batch)"),
    (
        "`@checked`, three arguments",
        "annotated(x, action, reward)",
        "jaxtyping with beartype",
        "jaxtyping_annotated(x, action, reward)",
    ),
    ("the same", "annotated(x, action, reward)", "the same, no result annotated", WITHOUT_RESULT),
    ("only reading shapes and dtypes", "only_reading(x, action, reward)", "the same", WITHOUT_RESULT),
    (
        "`Dims` and three checks",
        "shared_sizes(x, action, reward)",
        "by hand",
        "shared_sizes_by_hand(x, action, reward)",
    ),
    ("`assert_finite`, 32 x 8", "assert_finite(x)", "by hand", "assert x.isfinite().all()"),
    (
        "`assert_in_range`, 4096 x 64",
        "assert_in_range(big, 0, 1)",
        "by hand",
        "assert ((big >= 0) & (big <= 1)).all()",
    ),
]


def main() -> None:
    torch.set_num_threads(1)
    x = torch.rand(32, 8)
    values = {"x": x, "p": torch.nn.Parameter(x), "action": torch.rand(32, 2), "reward": torch.rand(32)}
    others = {"n": 8, "big": torch.rand(4096, 64), "Batch": Float[Tensor, "batch 8"]}
    for name, count in {"some": 500, "new": 20_000}.items():  # the second is more than guards remember
        others[name] = itertools.cycle([torch.empty(rows, 8, device="meta") for rows in range(count)])
    namespace = {**globals(), **{name: getattr(tl, name) for name in tl.__all__}, **values, **others}
    heading()
    for what, ours, peer_name, peer in CASES:
        times = race({"ours": ours, "peer": peer}, namespace, rounds=400)
        report(what, times["ours"], peer_name, times["peer"])
    print(f"| `import tensorlike`, after torch | {duration(import_seconds())} | | | |")


if __name__ == "__main__":
    main()
