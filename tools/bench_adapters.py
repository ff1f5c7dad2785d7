"""Each adapter method beside the native call, and guards on each library's arrays."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import torch
from timing import duration, heading, race, report

import tensorlike as tl
from tensorlike.adapters import adapter_for

CALLS = {
    "shape": "a.shape(x)",
    "unsqueeze": "a.unsqueeze(x)",
    "squeeze": "a.squeeze(x)",
    "to_list": "a.to_list(x)",
    "to_scalar": "a.to_scalar(one)",
    "full_like": "a.full_like(x, 2.0)",
    "concatenate": "a.concatenate([x, x])",
    "get_device": "a.get_device(x)",
    "to_device": "a.to_device(x, 'cpu')",
    "boolean_ones_like": "a.boolean_ones_like(x)",
    "apply_mask": "a.apply_mask(x, mask, -1.0)",
    "argsort_descending": "a.argsort_descending(x)",
}
SHARED = {
    "shape": "list(x.shape)",
    "unsqueeze": "lib.expand_dims(x, 0)",
    "squeeze": "x.squeeze(0)",
    "to_list": "x.tolist()",
    "to_scalar": "one.item()",
    "full_like": "lib.full_like(x, 2.0)",
    "concatenate": "lib.concatenate([x, x])",
    "get_device": "str(x.device)",
    "to_device": "x.to_device('cpu')",
    "boolean_ones_like": "lib.ones_like(x, dtype=bool)",
    "apply_mask": "lib.where(mask, -1.0, x)",
    "argsort_descending": "lib.argsort(-x)",  # the usual shortcut, wrong for NaN and unsigned integers
}
NATIVE = {
    torch: SHARED
    | {
        "unsqueeze": "x.unsqueeze(0)",
        "to_device": "x.to('cpu')",
        "apply_mask": "x.masked_fill(mask, -1.0)",
        "argsort_descending": "x.argsort(descending=True, stable=True)",
    },
    np: SHARED | {"unsqueeze": "x[None]"},
    jnp: SHARED
    | {"to_device": "x.to_device(x.device)", "argsort_descending": "lib.argsort(x, descending=True)"},
    mx: SHARED
    | {
        "full_like": "lib.full(x.shape, 2.0, x.dtype)",
        "get_device": "lib.default_device()",
        "to_device": "x",
        "boolean_ones_like": "lib.ones(x.shape, lib.bool_)",
    },
}


def main() -> None:
    torch.set_num_threads(1)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    values = np.random.default_rng(0).random((1, 16), np.float32)
    arrays = {torch: torch.tensor(values), np: values, jnp: jnp.array(values), mx: mx.array(values)}
    print(
        "| Method, on 1x16 floats | "
        + " | ".join(adapter_for(x).library_name for x in arrays.values())
        + " |"
    )
    print("|---" * 5 + "|")
    for method, call in CALLS.items():
        cells = []
        for lib, x in arrays.items():
            names = {"a": adapter_for(x), "lib": lib, "x": x, "one": x[0, 0], "mask": x > 0.5}
            times = race({"ours": call, "native": NATIVE[lib][method]}, names, rounds=15)
            cells.append(f"{duration(times['native'])} {(times['ours'] - times['native']) * 1e6:+.2f} µs")
        print(f"| {method} | {' | '.join(cells)} |", flush=True)
    print("\nEach cell is the native call's time, then what the adapter adds.\n")

    heading()
    for x in arrays.values():
        names = {"tl": tl, "x": x, "adapter_for": adapter_for}
        cases = {
            "shape": "tl.assert_shape(x, 'batch 16')",
            "hand": "assert x.ndim == 2 and x.shape[1] == 16",
            "lookup": "adapter_for(x)",
        }
        times, library = race(cases, names), adapter_for(x).library_name
        report(f"assert_shape, {library}", times["shape"], "by hand", times["hand"])
        report(f"adapter_for, {library}", times["lookup"], "that check by hand", times["hand"])


if __name__ == "__main__":
    main()
