"""The passes for deployment, run over the zoo: `python tools/zoo_deploy.py [PART_OF_A_NAME ...]`.

After `reuse_storage`, and after `lower_guards` and a round trip through pickle, a traced model must give the
same bits as before, and leave its inputs and its state as it did before.
"""

import argparse
import collections
import copy
import logging
import pickle
import sys
import warnings
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.proxy import TraceError
from zoo import CASES, SIZES
from zoo_cases import Call

import fx_passes
from fx_passes._sandbox.differences import flattened
from fx_passes._sandbox.harness import Harness
from tensorlike import SpecError


def bits(value: object) -> dict[str, Any]:
    """The dtype, shape, strides and bytes of every tensor, by path."""
    return {
        path: (
            part.dtype,
            part.shape,
            part.stride(),
            part.flatten().clone().view(torch.uint8).numpy().tobytes(),
        )
        for path, part in flattened(value, "").items()
        if isinstance(part, torch.Tensor)
    }


@torch.no_grad()
def observed(module: GraphModule, calls: list[Call]) -> list[dict[str, Any]]:
    seen = []
    state = copy.deepcopy(module.state_dict())
    for args, kwargs in copy.deepcopy(calls):
        torch.manual_seed(0)
        seen += [bits(module(*args, **kwargs)), bits((args, kwargs))]
    seen.append(bits(dict(module.named_parameters())))
    module.load_state_dict(state)
    return seen


def verdicts(name: str) -> tuple[str, str, int]:
    """One for each pass, and how many operations `reuse_storage` rewrote."""
    model, inputs = CASES[name]()
    calls = [inputs(*size) for size in SIZES]
    with torch.no_grad():  # tools/zoo.py judges the tracer, so what it refuses is left out here
        try:
            traced = fx_passes.trace(model, *calls[0])
        except TraceError:
            return "not traced", "not traced", 0
        calls = list(filter(Harness(traced).accepts, calls))
    assert calls, "the traced model accepts none of its inputs"
    expected = observed(traced, calls)

    def judged(module: GraphModule) -> str:
        return "identical" if observed(module, calls) == expected else "WRONG"

    reusing = fx_passes.reuse_storage(traced)
    try:
        lowered = judged(pickle.loads(pickle.dumps(fx_passes.lower_guards(traced))))
    except SpecError as error:
        lowered = "refused"
        print(error)
    return judged(reusing), lowered, len(reusing.meta["reuse_storage"].rewritten)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parts = parser.parse_args().names
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    tally: collections.Counter[str] = collections.Counter()
    for name in (name for name in CASES if any(part in name for part in parts)):
        try:
            reused, lowered, count = verdicts(name)
        except Exception as error:  # noqa: BLE001  # the other models still count
            print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
            tally["FAILED"] += 1
            continue
        print(f"{name}: reuse_storage {reused} ({count} operations), lower_guards {lowered}", flush=True)
        tally.update([f"reuse_storage {reused}", f"lower_guards {lowered}"])
        tally["operations rewritten"] += count
    print(dict(tally))
    return int(any(word.endswith(("WRONG", "FAILED")) for word in tally))


if __name__ == "__main__":
    sys.exit(main())
