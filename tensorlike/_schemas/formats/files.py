"""The schema file format: outlines to plain documents and back."""

import contextlib
import json
import os

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import plain_parts, require_within
from tensorlike._schemas.formats import documents
from tensorlike._schemas.formats.documents import MAX_FILE_BYTES, brief, keys_in, located, require_known
from tensorlike._schemas.formats.pandera_terms import from_pandera_document
from tensorlike._schemas.outline import Keys, Outline, make_outline, parse_path, parse_spec, path_text
from tensorlike._spec.spec import Spec

FORMAT, VERSION = "tensorlike-schema", 1

_FIELDS: list[str] = [field for field in Outline._fields if field != "checks"]


def to_text(outline: Outline, syntax: str, **json_options: object) -> str:
    document = {"format": FORMAT, "version": VERSION, **_fields(outline, ())}
    text = documents.dump(document, syntax, json_options)
    documents.parse(text, syntax)  # never write what is beyond the limits for reading
    return text


def save(text: str, path: str | os.PathLike[str]) -> None:
    documents.write_atomically(path, lambda file: file.write(text.encode()))


def load(path: str | os.PathLike[str], syntax: str | None = None) -> Outline:
    syntax = syntax or documents.syntax_of(path)
    with open(path, "rb") as file:
        text = file.read(MAX_FILE_BYTES + 1)  # enough for `parse` to refuse it
    try:
        return from_text(text, syntax)
    except SpecError as error:
        raise SpecError(f"{path}: {error}") from None


def from_text(text: str | bytes, syntax: str) -> Outline:
    return from_document(documents.parse(text, syntax))


def from_document(document: object) -> Outline:
    if not isinstance(document, dict):
        raise SpecError(f"a schema is a mapping with format, version and keys, got {brief(document)}")
    if "schema_type" in document:
        return from_pandera_document(document)
    if "format" not in document and document.get("version") not in (VERSION, str(VERSION)):
        try:
            return from_pandera_document({"schema_type": "tensordict", **document})
        except SpecError as error:
            raise SpecError(f"{error}\n  it was read in pandera's format, since it has no 'format'") from None
    if document.get("format") != FORMAT:
        raise SpecError(f"format must be {FORMAT!r}, got {brief(document.get('format'))}")
    version = document.get("version")
    if version not in (VERSION, str(VERSION)) or version is True:
        raise SpecError(
            f"version must be {VERSION}, the only one that this release reads; got {brief(version)}"
        )
    fields = {name: value for name, value in document.items() if name not in ("format", "version")}
    return _outline(fields, ())


def _fields(outline: Outline, at: Keys) -> dict[str, object]:
    where = path_text(at) or "the schema"
    if outline.checks:
        name = getattr(outline.checks[0], "__name__", repr(outline.checks[0]))
        raise SpecError(f"{where}: the custom check {name} is code and cannot be saved; use a Spec's rules")
    fields = outline.options()
    if outline.metadata is not None:
        fields["metadata"] = _plain(dict(outline.metadata), where)
    if outline.spec is not None:
        return {"spec": str(outline.spec), **fields}
    keys = {path_text((key,)): _fields(child, (*at, key)) for key, child in outline.keys.items()}
    shortened = {key: entry["spec"] if set(entry) == {"spec"} else entry for key, entry in keys.items()}
    return {**fields, "keys": shortened}


def _plain(metadata: dict[str, object], where: str) -> object:
    require_within(metadata, plain_parts, f"{where}: metadata")
    with contextlib.suppress(TypeError, ValueError):
        reread = json.loads(json.dumps(metadata, allow_nan=False))
        if reread == metadata:
            return reread
    raise SpecError(
        f"{where}: metadata can be saved only if it is made of dicts, lists, text and finite numbers"
    )


def _spec(text: object) -> Spec:
    """A Spec in a file, which cannot be a bare shape: YAML would silently cut `batch #n` at the `#`."""
    if not (isinstance(text, str) and "]" in text):
        raise SpecError(
            f"expected a Spec such as 'f32[batch 4]', got {brief(text)}; "
            "in YAML, quote one that starts with '[' or holds '#'"
        )
    return parse_spec(text)


def _outline(entry: object, at: Keys) -> Outline:
    with located(at):
        if not isinstance(entry, dict):
            return make_outline(_spec(entry))
        require_known(entry, _FIELDS)
        options = {name: value for name, value in entry.items() if name not in ("spec", "keys")}
        if ("spec" in entry) == ("keys" in entry):
            raise SpecError("expected either 'spec', for a tensor, or 'keys', for a container")
        if "spec" in entry:
            return make_outline(_spec(entry["spec"]), **options)
        keys = keys_in(entry)
    paths = [(parse_path(key), child) for key, child in keys.items()]
    placed = [(path, _outline(child, at + path)) for path, child in paths]
    with located(at):
        return make_outline(placed, **options)
