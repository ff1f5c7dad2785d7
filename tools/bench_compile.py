"""What guards cost a policy at batch 1 under `torch.compile`, with inductor."""

import torch
from bench_lowering import SPECS, Policy
from timing import heading, race, report
from torch import Tensor, fx, nn

import fx_passes
import tensorlike as tl


class Unguarded(Policy):
    def forward(self, state: Tensor) -> Tensor:
        return self.body(state)


_library = torch.library.Library("bench", "DEF")
_library.define("idle(Tensor x) -> ()")
_library.impl("idle", lambda x: None, "CompositeExplicitAutograd")
fx.node.has_side_effect(torch.ops.bench.idle.default)


class Idling(Policy):
    """The floor for a guard that raises from Python: one operator, which does nothing."""

    def forward(self, state: Tensor) -> Tensor:
        torch.ops.bench.idle.default(state)
        return self.body(state)


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    heading()
    state = torch.zeros(1, 8)
    for text in SPECS:
        model, plain = Policy(tl.Spec.parse(text)), Unguarded(tl.Spec.parse(text))
        traced = fx.symbolic_trace(model)
        stripped = fx_passes.strip_guards(traced)
        pairs: dict[str, tuple[nn.Module, nn.Module]] = {
            "the model": (model, plain),
            "traced": (traced, fx.symbolic_trace(plain)),
            "lowered, export": (fx_passes.lower_guards(traced, "export"), stripped),
        }
        if text is SPECS[-1]:
            pairs["an idle operator"] = (Idling(model.spec), plain)
        for name, pair in pairs.items():
            torch.compiler.reset()
            ours, peer = (torch.compile(module, fullgraph=True) for module in pair)
            times = race(
                {"ours": "ours(x)", "peer": "peer(x)"}, {"ours": ours, "peer": peer, "x": state}, 200
            )
            report(f"compiled, {name}: `{text}`", times["ours"], "the same without guards", times["peer"])


if __name__ == "__main__":
    main()
