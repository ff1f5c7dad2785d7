"""pandera's functions for files. They read its format and ours, and write ours, which loses nothing."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import torch

from tensorlike._base.errors import SpecError
from tensorlike._schemas.formats import documents, files, limits
from tensorlike.tensordict._schema import TensorDictSchema, from_outline, write


def from_yaml(yaml_schema: Any) -> TensorDictSchema:
    """Reads a path, an open file or YAML text."""
    return _read(yaml_schema, "yaml")


def from_json(source: Any) -> TensorDictSchema:
    """Reads a path, an open file or JSON text."""
    return _read(source, "json")


def to_yaml(dataframe_schema: TensorDictSchema, stream: Any = None, *, minimal: bool = True) -> str | None:
    """Writes to a path or an open file; with neither, returns the text."""
    return write(dataframe_schema, stream, "yaml", minimal)


def to_json(
    dataframe_schema: TensorDictSchema, target: Any = None, *, minimal: bool = True, **kwargs: Any
) -> str | None:
    """Writes to a path or an open file; with neither, returns the text. `kwargs` go to `json.dumps`."""
    return write(dataframe_schema, target, "json", minimal, **kwargs)


def save(dataframe_schema: TensorDictSchema, tensor_dict: Any, path: str | os.PathLike[str]) -> None:
    """Saves a batch together with its schema."""
    if isinstance(tensor_dict, dict):
        from tensordict import TensorDict

        rank = None if dataframe_schema.batch_size is None else len(dataframe_schema.batch_size)
        tensor_dict = TensorDict(tensor_dict).auto_batch_size_(rank)
    contents = {"tensordict": tensor_dict, "schema": to_json(dataframe_schema)}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    documents.write_atomically(path, functools.partial(torch.save, contents))


def load(path: str | os.PathLike[str]) -> Any:
    """The batch that `save`, ours or pandera's, wrote, validated by the schema saved with it."""
    import tensordict  # noqa: F401  (tells torch.load that a TensorDict is safe)

    contents = torch.load(path, weights_only=True)
    if not (isinstance(contents, dict) and {"tensordict", "schema"} <= contents.keys()):
        raise SpecError(f"{path} was not written by save(), so it has no schema; use torch.load")
    saved = contents["schema"]
    schema = from_json(saved.encode()) if isinstance(saved, str) else from_outline(files.from_document(saved))
    return schema.validate(contents["tensordict"])


def _read(source: Any, syntax: str) -> TensorDictSchema:
    if hasattr(source, "read"):
        source = source.read(limits.MAX_BYTES + 1)
    elif isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        return from_outline(files.load(source, syntax))
    return from_outline(files.from_text(source, syntax))


def _is_path(text: str) -> bool:
    return os.path.exists(text) or re.search(r"\n|^\s*\{", text) is None
