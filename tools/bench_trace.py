"""`trace` beside `torch.export` and eager. With the zoo's libraries installed, real models are added."""

import contextlib
import copy
import functools
import importlib.util
import io
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import duration, heading, race, report
from torch import Tensor, nn
from zoo import CASES
from zoo_cases import Builder, case, floats

import fx_passes

REAL = "sb3/ppo_torque sb3/sac torchrl/QMixer torchvision/resnet18 timm/vit timm/convnext transformers/bert"
REAL += " transformers/distilbert transformers/vit"


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(64), nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        assert x.dim() == 3 and x.shape[-1] == 64
        heads = self.qkv(self.norm(x)).view(*x.shape[:2], 3, 4, 16).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads.unbind(0), is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))

    def forward(self, observation: Tensor) -> Tensor:
        assert isinstance(observation, Tensor) and observation.shape[1] == 8
        return self.body(observation.view(len(observation), -1)).log_softmax(-1)


def convolutions() -> nn.Module:
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def models() -> Iterator[tuple[str, Builder]]:
    yield "policy", case(Policy, floats((8,)))
    yield "8 convolutions", case(convolutions, floats((8, 16, 16)))
    yield (
        "6 attention blocks",
        case(lambda: nn.Sequential(*(Attention() for _ in range(6))), floats((None, 64))),
    )
    yield "LSTM", case(lambda: nn.LSTM(8, 32, batch_first=True), floats((None, 8)))
    yield "encoder layer", case(lambda: nn.TransformerEncoderLayer(32, 4, 64), floats((None, 32)))
    if importlib.util.find_spec("timm"):
        yield from ((name, CASES[name]) for name in REAL.split())


def seconds(action: Callable[[], object], repeats: int = 3) -> float:
    """Of the processor, so that other programs do not count."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return min(times)


def floor(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    """What a capture takes if recording is free: three calls, and FX making and compiling each graph."""
    traced = fx_passes.trace(model, args, kwargs)
    graphs = {traced.train(mode).graph for mode in (True, False)}

    def least() -> None:
        for graph in graphs:
            for _ in range(3):
                model(*args, **kwargs)
            compile(copy.deepcopy(graph).python_code("self").src, "<floor>", "exec")

    return seconds(least)


def capture(name: str, build: Builder) -> tuple[float, float] | None:
    """How many times faster than export we are, and the floor is. Export gets a dynamic batch size too."""
    model, inputs = build()
    args, kwargs = inputs(4)
    shapes = torch.export.ShapesCollection()
    for tensor in (*args, *kwargs.values()):
        shapes[tensor] = {0: torch.export.Dim.AUTO}
    ours = seconds(lambda: fx_passes.trace(model, args, kwargs))
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # where it prints the graphs that it gives up on
            theirs = seconds(lambda: torch.export.export(model, args, kwargs, dynamic_shapes=shapes))
    except Exception as error:  # noqa: BLE001  # export has many
        print(f"| capture {name} | {duration(ours)} | torch.export | {type(error).__name__} | | |")
        return None
    report(f"capture {name}", ours, "torch.export", theirs)
    return theirs / ours, theirs / floor(model, args, kwargs)


def run(name: str, build: Builder) -> None:
    model, inputs = build()
    args, kwargs = inputs(32)
    traced = fx_passes.trace(model, args, kwargs)
    times = race({"traced": lambda: traced(*args, **kwargs), "eager": lambda: model(*args, **kwargs)})
    report(f"run {name}", times["traced"], "eager", times["eager"])


def chain(rounds: int) -> Callable[[Tensor], Any]:
    def function(x: Tensor) -> Tensor:
        for _ in range(rounds):
            assert x.shape[0] > 1
            x = x.sin() * 2
        return x

    return function


def growth() -> None:
    first = None
    for rounds in (100, 1000, 8334):
        function, x = chain(rounds), torch.ones(4)
        nodes = len(fx_passes.trace(function, (x,)).graph.nodes)
        each = seconds(lambda: fx_passes.trace(function, (x,)), 2) / nodes  # noqa: B023  # called at once
        first = first or (nodes, each)
        report(f"capture, for each of {nodes:,} nodes", each, f"each of {first[0]}", first[1])


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(16, 64)

    def forward(self, observations: Tensor) -> Tensor:
        hidden, outputs = observations.new_zeros(observations.shape[1], 64), []
        for step in observations:
            hidden = self.cell(step, hidden)
            outputs.append(hidden)
        return torch.stack(outputs)


def loops() -> None:
    model, steps = Recurrent(), torch.randn(64, 8, 16)
    traced = fx_passes.trace(model, (steps,))
    times = race({"traced": lambda: traced(steps), "eager": lambda: model(steps)})
    report("run a GRU cell for 64 steps", times["traced"], "eager", times["eager"])
    short, long = torch.randn(16, 8, 16), torch.randn(1016, 8, 16)
    added = {
        name: seconds(functools.partial(action, long)) - seconds(functools.partial(action, short))
        for name, action in (("capture", lambda x: fx_passes.trace(model, (x,))), ("eager", model))
    }
    report("capture, for 1,000 more steps", added["capture"], "eager, for those steps", added["eager"])


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    heading()
    ratios = [ratio for name, build in models() if (ratio := capture(name, build))]
    for what, each in zip(("capture", "its floor"), zip(*ratios, strict=True), strict=True):
        print(f"| {what}, the median | | torch.export | | {statistics.median(each):.1f}x faster |")
    growth()
    loops()
    for name, build in models():
        run(name, build)


if __name__ == "__main__":
    main()
