"""What `optimize` leaves of a policy's guards at batch 1, and how the passes' time grows with the graph."""

import copy
import itertools
import pickle
import time
from collections.abc import Callable

import torch
from timing import duration, heading, race, report
from torch import Tensor, fx, nn

import fx_passes
import tensorlike as tl

OBSERVATIONS, ACTIONS = 8, 4


class Policy(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.widths = [OBSERVATIONS, *[width] * depth, ACTIONS]
        linears = [nn.Linear(*pair) for pair in itertools.pairwise(self.widths)]
        self.body = nn.Sequential(*[layer for linear in linears for layer in (linear, nn.Tanh())][:-1])

    def forward(self, state: Tensor) -> Tensor:
        return self.body(state)


class Guarded(nn.Module):
    """The same layers, with a guard on the shape and dtype of the input and of each layer's result."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.body = policy.body
        widths = [OBSERVATIONS, *(width for width in policy.widths[1:] for _ in range(2))]
        self.specs = [tl.Spec(("batch", width), dtype=torch.float32) for width in widths]

    def forward(self, state: Tensor) -> Tensor:
        dims = tl.Dims()
        x = dims.check(state, self.specs[0])
        for layer, spec in zip(self.body, self.specs[1:], strict=False):
            x = dims.check(layer(x), spec)
        return x


def rejects(module: nn.Module, state: object) -> bool:
    try:
        module(state)
    except tl.GuardError:
        return True
    return False


def run_time() -> None:
    policy = Policy().eval()
    guarded = Guarded(policy)
    traced = fx.symbolic_trace(guarded)
    lean = fx_passes.optimize(traced)
    state = torch.randn(1, OBSERVATIONS)
    bad = [state[0], state[None], state[:, :7], state.double(), state.long(), None, state.tolist()]
    guards, proved = len(fx_passes.list_guards(traced)), len(lean.meta["optimize"].proved)
    rejected = sum(rejects(lean, x) for x in bad)
    print(f"proved {proved} of {guards} guards; rejects {rejected} of {len(bad)} bad inputs")
    assert proved == guards - 1 and rejected == len(bad) and torch.equal(lean(state), policy(state))
    heading()
    cases = {
        "guarded, eager": guarded,
        "unguarded, traced": fx.symbolic_trace(policy),
        "guarded, traced": traced,
        "guarded, traced and copied": copy.deepcopy(traced),
        "guarded, traced and reloaded": pickle.loads(pickle.dumps(traced)),
        "`optimize`": lean,
        "`optimize`, copied": copy.deepcopy(lean),
        "`optimize`, reloaded": pickle.loads(pickle.dumps(lean)),
        "`optimize` of `fx_passes.trace`": fx_passes.optimize(fx_passes.trace(guarded, (state,))),
        "`strip_guards`": fx_passes.strip_guards(traced),
    }
    names = {name: f"module{index}" for index, name in enumerate(["eager", *cases])}
    namespace = dict(zip(names.values(), [policy, *cases.values()], strict=True), x=state)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():  # each race picks its number of calls afresh, which one busy moment can spoil
            races = [
                race({name: f"{variable}(x)" for name, variable in names.items()}, namespace)
                for _ in range(12)
            ]
        times = {name: min(times[name] for times in races) for name in names}
        for name in cases:
            report(
                f"policy at batch 1, {mode.__name__}: {name}",
                times[name],
                "unguarded eager",
                times["eager"],
            )


def seconds(transform: Callable[[fx.GraphModule], object], traced: fx.GraphModule) -> float:
    start = time.process_time()
    transform(traced)
    return time.process_time() - start


def growth() -> None:
    graphs = [fx.symbolic_trace(Guarded(Policy(depth=depth))) for depth in (50, 200, 800)]
    sizes = [len(traced.graph.nodes) for traced in graphs]
    print(f"\n| Time per node | {' | '.join(f'{size} nodes' for size in sizes)} |\n|---|---|---|---|")
    for name in ("infer_shapes", "verify", "prove_guards", "hoist_guards", "optimize"):
        transform = getattr(fx_passes, name)
        best = [min(seconds(transform, traced) for _ in range(3)) for traced in graphs]
        print(f"| `{name}` | {' | '.join(duration(t / size) for t, size in zip(best, sizes, strict=True))} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_time()
    growth()
