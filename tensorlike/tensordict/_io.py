"""pandera's functions for files. They read its format and ours, and write ours, which loses nothing."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import torch

from tensorlike._base.errors import SpecError
from tensorlike._schemas.formats import documents, files
from tensorlike.tensordict._schema import TensorDictSchema, from_outline, write


def from_yaml(yaml_schema: object) -> TensorDictSchema:
    """Reads a path, an open file or YAML text.

    >>> import tensorlike.tensordict as pa
    >>> pa.from_yaml("{keys: {obs: {shape: [null, 4]}}}").keys["obs"].shape
    (None, 4)
    """
    return _read(yaml_schema, "yaml")


def from_json(source: object) -> TensorDictSchema:
    """Reads a path, an open file or JSON text.

    >>> import tensorlike.tensordict as pa
    >>> pa.from_json('{"keys": {"obs": {"dtype": "float32"}}}').keys["obs"].dtype
    DataType(torch.float32)
    """
    return _read(source, "json")


def to_yaml(dataframe_schema: TensorDictSchema, stream: object = None, *, minimal: bool = True) -> str | None:
    """Writes to a path or an open file; with neither, returns the text.

    >>> import tensorlike.tensordict as pa
    >>> pa.to_yaml(pa.TensorDictSchema({"obs": pa.Tensor("float32", (None, 4))})).splitlines()
    ['format: tensorlike-schema', 'version: 1', 'keys:', '  obs: f32[_ 4]']
    """
    return write(dataframe_schema, stream, "yaml", minimal)


def to_json(
    dataframe_schema: TensorDictSchema, target: object = None, *, minimal: bool = True, **kwargs: object
) -> str | None:
    """Writes to a path or an open file; with neither, returns the text. `kwargs` go to `json.dumps`.

    >>> import tensorlike.tensordict as pa
    >>> print(pa.to_json(pa.TensorDictSchema({"obs": pa.Tensor("float32")}), indent=None), end="")
    {"format": "tensorlike-schema", "version": 1, "keys": {"obs": "f32[...]"}}
    """
    return write(dataframe_schema, target, "json", minimal, **kwargs)


def save(dataframe_schema: TensorDictSchema, tensor_dict: object, path: str | os.PathLike[str]) -> None:
    """Saves a batch together with its schema.

    >>> import tensorlike.tensordict as pa
    >>> pa.save(pa.TensorDictSchema(["obs"]), {"obs": torch.ones(2)}, "batch.pt")
    """
    if isinstance(tensor_dict, dict):
        from tensordict import TensorDict

        rank = None if dataframe_schema.batch_size is None else len(dataframe_schema.batch_size)
        tensor_dict = TensorDict(tensor_dict).auto_batch_size_(rank)
    contents = {"tensordict": tensor_dict, "schema": to_json(dataframe_schema)}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    documents.write_atomically(path, functools.partial(torch.save, contents))


def load(path: str | os.PathLike[str]) -> Any:
    """The batch that `save`, ours or pandera's, wrote, validated by the schema saved with it.

    It reads with `weights_only=True`, which tensordict allows from 0.15.7 at the latest.

    >>> import tensorlike.tensordict as pa
    >>> torch.save({"obs": torch.ones(2)}, "batch.pt")
    >>> pa.load("batch.pt")
    Traceback (most recent call last):
    tensorlike.SpecError: batch.pt was not written by save(), so it has no schema; use torch.load
    """
    import tensordict  # noqa: F401  (tells torch.load that a TensorDict is safe)

    contents = torch.load(path, weights_only=True)
    if not (isinstance(contents, dict) and {"tensordict", "schema"} <= contents.keys()):
        raise SpecError(f"{path} was not written by save(), so it has no schema; use torch.load")
    saved = contents["schema"]
    schema = from_json(saved.encode()) if isinstance(saved, str) else from_outline(files.from_document(saved))
    return schema.validate(contents["tensordict"])


def _read(source: Any, syntax: str) -> TensorDictSchema:
    if hasattr(source, "read"):
        source = source.read(documents.MAX_FILE_BYTES + 1)
    elif isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        return from_outline(files.load(source, syntax))
    return from_outline(files.from_text(source, syntax))


def _is_path(text: str) -> bool:
    return os.path.exists(text) or re.search(r"\n|^\s*\{", text) is None
