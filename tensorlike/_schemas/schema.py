"""`Schema`: what each tensor in a batch must be."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import plain_parts, quoted, require_within
from tensorlike._base.origin import caller
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import inline_only
from tensorlike._guards.dims import Dims, bindings_of
from tensorlike._schemas import examples, inference, records, spaces
from tensorlike._schemas.failures import Failure
from tensorlike._schemas.formats import files
from tensorlike._schemas.formats.documents import located, require_known, syntax_of
from tensorlike._schemas.outline import (
    Batch,
    CustomCheck,
    Keys,
    Outline,
    make_outline,
    parse_path,
    parse_spec,
    path_text,
    require_shallow,
    tensor_entries,
)
from tensorlike._schemas.validation import Validator
from tensorlike._spec.spec import SizeLike, Spec


@stored_in("tensorlike")
class Schema:
    """Maps paths to Specs, for dicts, lists, tuples, dataclasses, Modules, TensorDicts and pytree nodes.

    A path is text such as `"next.obs"` or a tuple of keys. Under it stands a Spec, its text or a shape, a
    dict of further paths, or another Schema. `Schema(spec, ...)` describes one tensor with its own options.

    `batch_size` is a TensorDict's batch size, and the leading sizes of every tensor. `device` applies to the
    tensors whose Spec names none. `strict` refuses other keys. `coerce` casts instead of refusing, where no
    value changes. `optional` lets the whole be absent. Each of `checks` takes the whole and returns a bool or
    a bool tensor. `space` names a kind of Gymnasium space, such as `"Box"`, and so takes what that takes for
    its array or container. The other arguments are notes, which files keep.

    >>> schema = tl.Schema({"obs": "f32[batch 4]", "next.reward": "[batch] finite"})
    >>> batch = schema.validate({"obs": torch.zeros(8, 4), "next": {"reward": torch.ones(8)}})
    """

    __slots__ = ("_outline", "_validator")

    def __init__(
        self,
        keys: "Mapping[Any, object] | Spec | str",
        *,
        batch_size: SizeLike | str | Sequence[SizeLike | str | None] | None = None,
        device: str | torch.device | None = None,
        strict: bool = False,
        coerce: bool = False,
        optional: bool = False,
        checks: CustomCheck | Sequence[CustomCheck] = (),
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, object] | None = None,
        space: str | None = None,
    ) -> None:
        require_within(keys, _described, "the schema")
        require_within(metadata, plain_parts, "metadata")
        options = {"batch_size": batch_size, "device": device, "strict": strict, "coerce": coerce}
        notes = {"name": name, "title": title, "description": description, "metadata": metadata}
        self._outline: Outline = make_outline(
            _contents(keys, ()), optional=optional, checks=checks, space=space, **options, **notes
        )
        self._validator: Validator = Validator(self._outline)

    @inline_only
    def validate(self, batch: Batch, *, lazy: bool = False, dims: Dims | None = None) -> Batch:
        """Returns `batch`, or a new one if coercion cast something. Raises `GuardError` if it does not fit.

        With `lazy` the error lists every failure. With `dims` the names bind there instead of afresh.

        >>> tl.Schema({"obs": "batch 4"}).validate({"obs": torch.zeros(8, 3)})
        Traceback (most recent call last):
        tensorlike.GuardError: obs: expected [batch, 4], got f32[8, 3]
          guard at ...
        """
        if dims is not None and not isinstance(dims, Dims):
            raise SpecError(f"dims must be a Dims, got {type(dims).__name__}")
        result, failures = self._validator.run(batch, lazy, None if dims is None else bindings_of(dims))
        if failures:
            heading = [f"{len(failures)} failures"] if len(failures) > 1 else []
            lines = heading + [entry.message for entry in failures]
            raise caller("validate", None).failure("\n".join(lines))
        return result

    def failures(self, batch: object) -> list[Failure]:
        """Everything that is wrong with `batch`, each with its `path`, `kind` and `message`.

        >>> [failure.kind for failure in tl.Schema({"a": "n", "b": "i64[n]"}).failures({"b": torch.ones(2)})]
        ['missing', 'dtype']
        """
        return list(self._validator.run(batch, True, None)[1])

    @property
    def specs(self) -> dict[str, Spec]:
        """The Spec of each tensor by path, with the device and optionality that it inherits."""
        return {path_text(entry.path): Spec.parse(entry.spec) for entry in tensor_entries(self._outline)}

    def replace(self, **changes: object) -> "Schema":
        """A copy with some of the constructor's options changed."""
        outline = self._outline
        require_known(changes, Outline._fields[2:])
        contents = outline.spec or [((key,), child) for key, child in outline.keys.items()]
        return schema_of(make_outline(contents, **{**outline.options(), **changes}))

    def example(self, seed: SizeLike = 0, /, **sizes: SizeLike | Sequence[SizeLike]) -> Any:
        """A random batch that fits, as nested dicts. Keywords give named sizes, such as `batch=32`.

        >>> tl.Schema({"obs": "f32[batch 4]"}).example(batch=32)["obs"].shape
        torch.Size([32, 4])
        """
        batch = examples.example(self._outline, sizes, seed)
        failures = self.failures(batch)
        if failures:
            raise SpecError("found no example that fits the schema: " + failures[0].message[:500])
        return batch

    @staticmethod
    def infer(batch: object, /, *more: object, ranges: bool = False) -> "Schema":
        """The keys, dtypes and shapes of these batches, at any batch size. `ranges` adds their extremes.

        >>> tl.Schema.infer({"obs": torch.zeros(8, 4)})
        Schema({'obs': 'f32[batch 4]'}, batch_size='batch')
        """
        return schema_of(inference.infer((batch, *more), ranges))

    @staticmethod
    def from_class(cls: type[object]) -> "Schema":
        """From the annotations of a dataclass, NamedTuple, TypedDict or tensorclass.

        >>> from typing import TypedDict
        >>> tl.Schema.from_class(TypedDict("Step", {"obs": Annotated[Tensor, tl.Spec("batch 4")]}))
        Schema({'obs': '[batch 4] library=torch'})
        """
        return schema_of(records.outline_of_class(cls))

    @staticmethod
    def from_gymnasium(space: object, batch: str = "*batch", *, dtype: object = None) -> "Schema":
        """Accepts what a space, or a dict of spaces, contains, with the axes in `batch` before each shape.

        An environment stands for its spaces under "obs" and "action", and a vector environment for those of
        one of its members. `dtype` takes the place of each `Box`'s, for a model that gets them converted.

        >>> from gymnasium.spaces import Discrete
        >>> tl.Schema.from_gymnasium(Discrete(3))
        Schema('i64[*batch] low=0 high=2', space='Discrete')
        """
        return schema_of(spaces.from_space(spaces.spaces_of_environment(space) or space, batch, dtype))

    def to_json(self) -> str:
        """The text that `from_json` reads back. A custom check cannot be written, and is an error."""
        return files.to_text(self._outline, "json")

    def to_yaml(self) -> str:
        """The text that `from_yaml` reads back."""
        return files.to_text(self._outline, "yaml")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.json`, `.yaml` or `.yml` file, completely or not at all.

        >>> tl.Schema({"obs": "f32[batch 4]"}).save("step.json")
        >>> tl.Schema.load("step.json")
        Schema({'obs': 'f32[batch 4]'})
        """
        files.save(files.to_text(self._outline, syntax_of(path)), path)

    @staticmethod
    def from_json(text: str | bytes) -> "Schema":
        """From JSON text in our format or pandera's."""
        return schema_of(files.from_text(text, "json"))

    @staticmethod
    def from_yaml(text: str | bytes) -> "Schema":
        """From YAML text in our format or pandera's. No code is ever run."""
        return schema_of(files.from_text(text, "yaml"))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Schema":
        """Reads a `.json`, `.yaml` or `.yml` file in our format or pandera's."""
        return schema_of(files.load(path))

    def __eq__(self, other: object) -> bool:
        return self._outline == other._outline if isinstance(other, Schema) else NotImplemented

    def __hash__(self) -> int:
        return hash((self._outline.spec, frozenset(self._outline.keys)))

    def __repr__(self) -> str:
        return _source(self._outline, whole=True)

    def __reduce__(self) -> tuple[Callable[[Outline], "Schema"], tuple[Outline]]:
        return schema_of, (self._outline,)


def schema_of(outline: Outline) -> Schema:
    """The Schema that says `outline`. Pickles name this function."""
    schema = object.__new__(Schema)
    schema._outline, schema._validator = outline, Validator(outline)
    return schema


def _described(part: object) -> Collection[object]:
    """What stands under the keys of a part of a schema."""
    part = part._outline if isinstance(part, Schema) else part
    return (
        part.keys.values()
        if isinstance(part, Outline)
        else part.values()
        if isinstance(part, Mapping)
        else ()
    )


def _contents(keys: object, at: Keys) -> Spec | list[tuple[Keys, Outline]]:
    if isinstance(keys, Spec):
        return keys
    if isinstance(keys, (str, tuple)):
        with located(at):
            return parse_spec(keys) if isinstance(keys, str) else Spec(keys)
    require_shallow(len(at))
    if not isinstance(keys, Mapping):
        raise SpecError(
            f"{path_text(at) or 'keys'}: expected a Spec, a shape, a dict or a Schema, got {quoted(keys)}"
        )
    placed = [(parse_path(path), value) for path, value in keys.items()]
    return [
        (path, value._outline if isinstance(value, Schema) else make_outline(_contents(value, at + path)))
        for path, value in placed
    ]


def _source(outline: Outline, whole: bool = False) -> str:
    keys = ", ".join(f"{path_text((key,))!r}: {_source(child)}" for key, child in outline.keys.items())
    contents = "{" + keys + "}" if outline.spec is None else repr(str(outline.spec))
    options = [f"{name}={value!r}" for name, value in outline.options().items()]
    return f"Schema({', '.join([contents, *options])})" if whole or options else contents
