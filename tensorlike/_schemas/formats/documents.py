"""JSON and YAML text to plain data and back, within limits, and files that are never half-written."""

import contextlib
import difflib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_DEPTH, plain_parts, quoted, require_within
from tensorlike._schemas.outline import Keys, path_text

MAX_FILE_BYTES: int = 8 * 2**20
_TOO_DEEP = f"the text nests more than {MAX_DEPTH} levels deep"
_SUFFIXES = {".json": "json", ".yaml": "yaml", ".yml": "yaml"}


def syntax_of(path: str | os.PathLike[str]) -> str:
    syntax = _SUFFIXES.get(Path(path).suffix.lower())
    if syntax is None:
        raise SpecError(f"{path}: the name of a schema file ends in .json, .yaml or .yml")
    return syntax


def parse(text: str | bytes, syntax: str) -> object:
    if not isinstance(text, (str, bytes)):
        raise SpecError(f"expected the text of a schema, got {type(text).__name__}; Schema.load reads a file")
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(data) > MAX_FILE_BYTES:
        raise SpecError(f"a schema file can have at most {MAX_FILE_BYTES // 2**20} MiB")
    try:
        document = json.loads(data, object_pairs_hook=_unique) if syntax == "json" else _yaml().load(data)
    except RecursionError:
        raise SpecError(_TOO_DEEP) from None
    except UnicodeDecodeError as error:
        raise SpecError(f"not UTF-8 or UTF-16 text (byte {error.start}); save it as UTF-8") from None
    except json.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 30]
        found = f"at {near!r}" if near else "at the end" if error.doc.strip() else "the text is empty"
        raise SpecError(f"not valid JSON: {error} ({found})") from None
    except SpecError:
        raise
    except ValueError as error:
        raise SpecError(f"not valid {syntax.upper()}: {error}") from None
    require_within(document, plain_parts, "the text")
    return document


def dump(document: object, syntax: str, json_options: Mapping[str, Any]) -> str:
    """The text of a document. Of the options of `json.dumps`, YAML heeds `ensure_ascii`."""
    options = {"ensure_ascii": False, "indent": 2, **json_options}
    if syntax != "json":
        return str(_yaml().dump(document, options["ensure_ascii"]))
    text = json.dumps(document, **options) + "\n"
    return text.encode(errors="backslashreplace").decode()  # half a surrogate pair fits no encoding


def write_atomically(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    """Has `write` fill a binary file, which then takes the place of `path` in one step."""
    target = Path(path).resolve()  # a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise SpecError(f"the key {quoted(key)} appears twice")
        mapping[key] = value
    return mapping


def _yaml() -> ModuleType:
    try:
        from tensorlike._schemas.formats import yaml_text
    except ImportError as error:
        raise ImportError("YAML schemas need PyYAML: pip install PyYAML") from error
    return yaml_text


def require_known(given: Collection[object], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, 1)
            hint = f"did you mean {close[0]!r}?" if close else "the options are " + ", ".join(known)
            raise SpecError(f"unknown option {quoted(name)}; {hint}")


def keys_in(container: Mapping[str, object]) -> dict[object, object]:
    keys = container.get("keys")
    if not isinstance(keys, dict):
        raise SpecError(f"keys must be a mapping, got {brief(keys)}")
    return keys


def brief(value: object) -> str:
    return "nothing" if value is None else quoted(value)


@contextlib.contextmanager
def located(at: Keys) -> Iterator[None]:
    """Puts the key in front of a complaint about it."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{path_text(at):.200}: {error}" if at else str(error)) from None
