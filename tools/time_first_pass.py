"""The first `verify` and the first `optimize` of real models, with free sizes, beside their trace.

It needs the libraries of `make zoo`. Each figure comes from a new process, in which no pass has run before.
"""

import importlib
import multiprocessing
import sys
import time
import warnings

import torch
import zoo_text
import zoo_vision

import fx_passes

CASES = {**zoo_vision.CASES, **zoo_text.CASES}
USUAL = [f"timm/{name}" for name in ("vit", "convnext", "swinv2", "nfnet", "efficientvit", "mobilevitv2")]
USUAL += [f"transformers/{name}" for name in ("bert", "gpt2", "llama", "t5")]


def ratio(name: str, transform: str) -> tuple[float, float]:
    """The seconds of the trace, and those of the pass as a multiple."""
    warnings.simplefilter("ignore")
    model, inputs = CASES[name]()
    args, kwargs = inputs()
    start = time.process_time()
    traced = fx_passes.trace(model, args, kwargs)
    middle = time.process_time()
    if transform == "verify":
        tensors = kwargs or {next(iter(traced.graph.nodes)).target: args[0]}
        specs = {key: "f32[b 3 h w]" if x.is_floating_point() else "i64[b t]" for key, x in tensors.items()}
        fx_passes.verify(traced, specs)
    else:
        fx_passes.optimize(traced)
    return middle - start, (time.process_time() - middle) / (middle - start)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for library in ("timm", "transformers.modeling_utils"):  # once, for all the processes
        importlib.import_module(library)
    print("| Model | Trace | `verify` | `optimize` |\n|---|---|---|---|")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for case in sys.argv[1:] or USUAL:
            (seconds, verify), (_, optimize) = (pool.apply(ratio, (case, t)) for t in ("verify", "optimize"))
            print(f"| {case} | {seconds:.2f} s | {verify:.2f}x | {optimize:.2f}x |", flush=True)
