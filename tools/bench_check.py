"""`tensorlike check` on 100 small functions, beside a process that only imports torch and them."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import heading, report

ROUNDS = 3
IMPORTS = """\
from typing import Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
"""
# Each is written twenty times, under other names.
FUNCTIONS = """
def attend_N(q: Float[Tensor, "b n dN"], k: Float[Tensor, "b m dN"]) -> Float[Tensor, "b n m"]:
    return (q @ k.mT).softmax(-1)

def pool_N(x: Float[Tensor, "b tN d"], mask: Bool[Tensor, "b tN"] | None = None) -> Float[Tensor, "b d"]:
    return (x if mask is None else x * mask[..., None]).sum(1)

def loss_N(q: Float[Tensor, "bN a"], action: Int[Tensor, "bN"], how: Literal["sum", "mean"] = "sum"):
    return getattr(q.gather(1, action[:, None]).square(), how)()

def normalise_N(x: Float[Tensor, "*batch dN"]) -> Float[Tensor, "*batch dN"]:
    return x / x.norm(dim=-1, keepdim=True)

class Value_N(nn.Module):
    def __init__(self, inputs: int, hidden: int = 32):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, state: Float[Tensor, "b sN"]) -> Float[Tensor, "b"]:
        return self.net(state).squeeze(-1)
"""


def seconds(arguments: list[str], folder: str) -> tuple[float, float, str]:
    """The time on the clock and the CPU time of one process with its children, and what it prints."""
    before = os.times()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=True
    )
    after = os.times()
    return after.elapsed - before.elapsed, sum(after[2:4]) - sum(before[2:4]), done.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        copies = (FUNCTIONS.replace("_N", f"_{index}").replace("N ", f"{index} ") for index in range(20))
        text = "".join(copy.replace('N"', f'{index}"') for index, copy in enumerate(copies))
        Path(folder, "hundred.py").write_text(IMPORTS + text)
        commands = ["-m", "tensorlike", "check", "hundred.py"], ["-c", "import hundred"]
        rounds = [[seconds(command, folder) for command in commands] for _ in range(ROUNDS)]
    ours, peer = zip(*rounds, strict=True)
    assert ours[0][2] == "Checked 100 functions: 0 errors, 0 warnings, 0 skipped.\n", ours[0][2]
    heading()
    for index, clock in enumerate(("on the clock", "CPU time")):
        best = (min(each[index] for each in runs) for runs in (ours, peer))
        report(f"`check` on 100 functions, {clock}", next(best), "importing them", next(best))


if __name__ == "__main__":
    main()
