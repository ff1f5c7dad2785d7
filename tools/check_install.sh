#!/usr/bin/env bash
# Installs the committed tree from a wheel and from a git URL, and uses each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
"${PYTHON:-python3}" -m venv venv
install() { venv/bin/pip install --quiet --constraint clone/constraints.txt "$@"; }
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./clone
cp clone/examples/dqn.py .

cat > model.py <<'PYTHON'
from typing import Annotated

import torch
import fx_passes
import tensorlike as tl


class Policy(torch.nn.Linear):
    @tl.checked
    def forward(self, state: Annotated[torch.Tensor, tl.Spec("batch 4", dtype="f32")]):
        return tl.assert_shape(super().forward(state), "batch 2")


policy = Policy(4, 2)

if __name__ == "__main__":
    for traced in (torch.fx.symbolic_trace(policy), fx_passes.trace(policy)):
        lean = fx_passes.optimize(traced)
        tl.Schema({"q": "f32[3 2]"}).validate({"q": lean(torch.ones(3, 4))})
        try:
            lean(torch.ones(3, 5))
        except tl.GuardError:
            continue
        raise SystemExit("bad input was accepted")
PYTHON

use_the_core() {
    venv/bin/python model.py
    venv/bin/tensorlike doctor model.py:policy
    venv/bin/python -m tensorlike show model.py:policy
    test -f venv/lib/python*/site-packages/tensorlike/py.typed
    test -f venv/lib/python*/site-packages/fx_passes/py.typed
}

echo "== the wheel, with no extra"
wheel=$(echo dist/*.whl)
install "$wheel"
use_the_core
install "$wheel[demo]"
venv/bin/python dqn.py --steps 1500

echo "== the pytest plugin"
install pytest
cat > test_model.py <<'PYTHON'
import sys


def test_torch_is_loaded_only_on_request(request):
    assert ("torch" in sys.modules) == bool(request.config.getoption("--tensorlike"))
PYTHON
venv/bin/python -m pytest --quiet test_model.py
venv/bin/python -m pytest --quiet test_model.py --tensorlike=model

echo "== the git URL"
venv/bin/pip uninstall --quiet --yes tensorlike
install "git+file://$root" libcst
use_the_core
venv/bin/python dqn.py --steps 1500
venv/bin/tensorlike fix model.py
echo "both installs work"
