"""The zoo's Stable-Baselines3 policies in onnxruntime: `python tools/zoo_onnx.py [PART_OF_A_NAME ...]`.

Each is traced at one batch size and exported with no further help. The file must then give what the untraced
model gives, at other batch sizes. One that samples is exported as it is, and with `deterministic=True`.
"""

import argparse
import collections
import inspect
import pathlib
import sys
import tempfile

import onnxruntime
import torch
from zoo import CASES

import fx_passes
from fx_passes._lowering.torch_private import tensors_by_path

TRACED_AT, BATCHES = 3, (1, 2, 17)


@torch.no_grad()
def verdict(name: str, path: pathlib.Path) -> str:
    model, inputs = CASES[name]()
    args, _ = inputs(TRACED_AT)
    fx_passes.export(fx_passes.trace(model, args), path)
    options = (
        {"deterministic": True} if "deterministic" in inspect.signature(model.forward).parameters else {}
    )
    if options:
        fx_passes.export(fx_passes.trace(model, args, options), path)
    session = onnxruntime.InferenceSession(path)
    for batch in BATCHES:
        args, _ = inputs(batch)
        arrays = [tensor.numpy() for tensor in tensors_by_path(args).values()]
        found = session.run(
            None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
        )
        expected = list(tensors_by_path(model(*args, **options)).values())
        torch.testing.assert_close(list(map(torch.as_tensor, found)), expected, rtol=1e-4, atol=1e-5)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    return f"{path.stat().st_size / 1000:.0f} kB, from {weights / 1000:.0f} kB of weights"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["sb3/"])
    parts = parser.parse_args().names
    tally: collections.Counter[str] = collections.Counter()
    for name in (name for name in CASES if any(part in name for part in parts)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                word, detail = "agrees", verdict(name, pathlib.Path(folder, "policy.onnx"))
            except Exception as error:  # noqa: BLE001  # the other models still count
                word, detail = "FAILED", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        tally[word] += 1
        print(f"{word:8}{name}: {detail}", flush=True)
    print(f"{tally['agrees']} of {tally.total()} agree")
    return int(tally["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
