"""Real models, unmodified, held against eager: `python tools/zoo.py [--stock] [PART_OF_A_NAME ...]`.

Other tools import `CASES`, which maps a name such as "timm/resnet18" to a builder. A builder imports its
library, seeds torch, and returns a model in eval mode with `inputs(batch=2, length=8) -> (args, kwargs)`.
`length` is that of a sequence, and other models ignore it.
"""

import argparse
import collections
import logging
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import zoo_paths
import zoo_rl
import zoo_text
import zoo_vision
from zoo_cases import Builder

import fx_passes
from fx_passes._sandbox.harness import Harness, compare

CASES: dict[str, Builder] = {**zoo_rl.CASES, **zoo_vision.CASES, **zoo_text.CASES, **zoo_paths.CASES}

SIZES = ((3, 8), (5, 11))  # the first is traced


def verdict(build: Builder, tracer: Callable[..., torch.fx.GraphModule]) -> tuple[str, str]:
    """ "correct", "refused", "raises" on a valid input, or "WRONG"; with the reason."""
    model, inputs = build()
    calls = [inputs(*size) for size in SIZES]
    trial = Harness(model)
    try:
        with trial.isolated():
            traced = tracer(model, *calls[0])
    except Exception as error:  # noqa: BLE001  # that is the verdict
        return "refused", str(error)
    if tracer is not stock and list(traced.state_dict()) != list(model.state_dict()):
        return "WRONG", "the keys of state_dict() differ"
    try:
        compare(trial, traced, calls, [])
    except AssertionError as error:
        return "raises" if error.__cause__ else "WRONG", str(error)
    return "correct", ""


def stock(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.fx.GraphModule:
    return torch.fx.symbolic_trace(model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--stock", action="store_true", help="use torch.fx.symbolic_trace")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    tally: collections.Counter[str] = collections.Counter()
    for name, build in CASES.items():
        if any(part in name for part in options.names):
            start = time.perf_counter()
            word, reason = verdict(build, stock if options.stock else fx_passes.trace)
            tally[word] += 1
            reason = " ".join(reason.split())[:400]
            print(f"{word:8}{name} ({time.perf_counter() - start:.1f} s)  {reason}", flush=True)
    print(f"{tally['correct']} of {tally.total()} correct: {dict(tally)}")
    return int(not options.stock and (tally["WRONG"] > 0 or tally["correct"] < 0.95 * tally.total()))


if __name__ == "__main__":
    sys.exit(main())
