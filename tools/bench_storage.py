"""`reuse_storage` beside the plain graph and torch's `reinplace`, and the cost of the storage guards."""

import copy
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from timing import duration, heading, race, report
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.reinplace import reinplace
from torch.profiler import ProfilerActivity, profile

import fx_passes
import tensorlike as tl
from tensorlike.storage import OwnedTensor, assert_no_alias, can_mut


def chain(x: Tensor) -> Tensor:
    y = torch.relu(tl.assert_shape(x, "batch 1024") * 2 + 1) - 0.5
    return torch.tanh(-(torch.sigmoid(y * 0.1) + x)).abs()


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + super().forward(x))


def residual_mlp(width: int) -> nn.Module:
    return nn.Sequential(
        *(Residual(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)) for _ in range(4))
    )


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def convolution(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


def bottleneck_resnet() -> nn.Module:
    """Blocks like those of ResNet-50."""

    def block() -> nn.Module:
        narrow = [*convolution(64, 16, kernel=1), nn.ReLU(), *convolution(16, 16), nn.ReLU()]
        return Residual(*narrow, *convolution(16, 64, kernel=1))

    stem = [*convolution(3, 64), nn.ReLU()]
    return nn.Sequential(*stem, block(), block(), block(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def resnet() -> nn.Module:
    """A ResNet for 32x32 images, with out-of-place activations."""
    layers = []
    for inputs, width, stride in ((3, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [*convolution(inputs, width, stride), nn.ReLU()]
        layers += [
            Residual(*convolution(width, width), nn.ReLU(), *convolution(width, width)) for _ in range(3)
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)).eval()


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that torch's allocator holds at once during `run`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


class Floor(fx.Interpreter):
    """Finds the most memory that one linear layer or convolution needs, with all that is alive around it."""

    most = 0

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        layer = self.fetch_attr(target)
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            alive = sum(value.nbytes for node, value in self.env.items() if node.op != "placeholder")
            self.most = max(self.most, alive + peak_bytes(lambda: layer(*args)))
        return layer(*args)


@torch.no_grad()
def compare(name: str, model: Callable[[Tensor], Tensor], x: Tensor) -> None:
    traced = fx.symbolic_trace(model)
    plain = fx_passes.strip_guards(traced)
    modules = {
        "plain": traced,
        "reuse_storage": fx_passes.reuse_storage(traced),
    }
    if not list(plain.parameters()):  # `reinplace` fails on a graph that has any
        modules["reinplace"] = reinplace(copy.deepcopy(plain), x)
        modules["make_fx + reinplace"] = reinplace(make_fx(plain)(x), x)
    runs = {key: lambda module=module: module(x) for key, module in modules.items()}
    assert torch.equal(runs["plain"](), runs["reuse_storage"]())
    times, peaks = race(runs, rounds=15), {key: peak_bytes(run) for key, run in runs.items()}
    cells = [f"{duration(times['plain'])}, {peaks['plain'] / 2**20:.3g} MiB"]
    for key in list(runs)[1:]:
        cells.append(
            f"{times['plain'] / times[key]:.2f}x the speed, {peaks[key] / peaks['plain']:.2f}x the peak"
        )
    cells += ["does not apply"] * (4 - len(cells))
    (floor := Floor(plain)).run(x)
    cells.append(f"{floor.most / peaks['plain']:.2f}x" if floor.most else "")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def guards() -> None:
    heading()
    x = torch.ones(4)
    batch = {"obs": torch.ones(4)}

    def of_a_variable() -> bool:
        made = x.clone()
        return can_mut(made)

    times = race(
        {"variable": of_a_variable, "held": lambda: can_mut(batch["obs"]), "clone": x.clone}, rounds=5
    )
    report("can_mut of a variable", times["variable"] - times["clone"], "a clone of 4 floats", times["clone"])
    report("can_mut in a dict in a closure", times["held"], "the same", times["clone"])
    for count in (100, 1000):
        a, b = ([torch.ones(1) for _ in range(count)] for _ in range(2))
        cases = {
            "ours": lambda a=a, b=b: assert_no_alias(a, b),
            "hand": lambda a=a, b=b: {t.untyped_storage().data_ptr() for t in a}.isdisjoint(
                t.untyped_storage().data_ptr() for t in b
            ),
        }
        times = race(cases, rounds=5)
        report(
            f"assert_no_alias, {count} tensors a side",
            times["ours"],
            "sets of addresses",
            times["hand"],
        )
    big = torch.randn(4096, 1024)

    def owned() -> None:
        handle = OwnedTensor.new(big)
        for _ in range(10):
            handle = handle.unary_ops(Tensor.neg_, torch.neg)

    def allocating() -> None:
        y = big
        for _ in range(10):
            y = y.neg()

    times = race({"owned": owned, "allocating": allocating}, rounds=5)
    report("OwnedTensor, ten operations on 4096x1024", times["owned"], "plain tensors", times["allocating"])


def main() -> None:
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler would log each start and stop
    torch.set_num_threads(1)
    print(
        "| Model | Plain graph | reuse_storage | reinplace | make_fx + reinplace | Floor |\n"
        + "|---" * 6
        + "|"
    )
    compare("ten elementwise operations, 4096x1024", chain, torch.randn(4096, 1024))
    compare("ten elementwise operations, 1x1024", chain, torch.randn(1, 1024))
    compare("MLP 256-1024-256, batch 2048", mlp(256, 1024, 256), torch.randn(2048, 256))
    compare("MLP 8-64-64-4, batch 1", mlp(8, 64, 64, 4), torch.randn(1, 8))
    compare("residual MLP, 2048x256", residual_mlp(256), torch.randn(2048, 256))
    compare("residual MLP, 1x256", residual_mlp(256), torch.randn(1, 256))
    compare("ResNet, 32 images of 32x32", resnet(), torch.randn(32, 3, 32, 32))
    for name, model in (("ResNet", resnet()), ("ResNet of bottlenecks", bottleneck_resnet())):
        images = torch.randn(32, 3, 32, 32).to(memory_format=torch.channels_last)
        compare(f"{name}, channels last", model.to(memory_format=torch.channels_last), images)
    print()
    guards()


if __name__ == "__main__":
    main()
