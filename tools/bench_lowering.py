"""What a guarded policy costs at batch 1 with its guards as they are, stripped and lowered."""

import pickle
import warnings

import torch
from timing import heading, race, report
from torch import Tensor, fx, nn
from torch.export import Dim

import fx_passes
import tensorlike as tl

SPECS = ("f32[batch 8]", "f32[batch 8] finite low=-10 high=10")


class Policy(nn.Module):
    def __init__(self, spec: tl.Spec) -> None:
        super().__init__()
        self.spec = spec
        self.body = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))

    def forward(self, state: Tensor) -> Tensor:
        return self.body(tl.assert_matches(state, self.spec))


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")  # TorchScript is deprecated
    torch.set_num_threads(1)
    heading()
    state = torch.zeros(1, 8)
    for text in SPECS:
        traced = fx.symbolic_trace(Policy(tl.Spec.parse(text)))
        stripped = fx_passes.strip_guards(traced)
        pairs = {
            "guards as they are": (traced, stripped),
            "lowered, fx": (fx_passes.lower_guards(traced), stripped),
            "lowered, fx, saved and loaded": tuple(
                pickle.loads(pickle.dumps(fx_passes.lower_guards(module))) for module in (traced, stripped)
            ),
            "lowered, script": tuple(
                map(torch.jit.script, (fx_passes.lower_guards(traced, "script"), stripped))
            ),
            "lowered, export": tuple(
                torch.export.export(module, (state,)).module()
                for module in (fx_passes.lower_guards(traced, "export"), stripped)
            ),
            "lowered, export, dynamic batch": tuple(
                torch.export.export(module, (torch.zeros(2, 8),), dynamic_shapes=[{0: Dim.DYNAMIC}]).module()
                for module in (fx_passes.lower_guards(traced, "export"), stripped)
            ),
        }
        for name, (ours, peer) in pairs.items():
            times = race({"ours": "ours(x)", "peer": "peer(x)"}, {"ours": ours, "peer": peer, "x": state})
            report(f"{name}: `{text}`", times["ours"], "the same form, stripped", times["peer"])


if __name__ == "__main__":
    main()
