"""`TensorDictSchema` and `Tensor`: pandera's arguments, turned into a `Schema`."""

import codecs
import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import quoted
from tensorlike._schemas import inference
from tensorlike._schemas.entries import batch_size_of
from tensorlike._schemas.failures import Failure
from tensorlike._schemas.formats import files
from tensorlike._schemas.formats.pandera_terms import keys_of, spec_of, torch_dtype
from tensorlike._schemas.outline import Batch, Keys, Outline, make_outline
from tensorlike._schemas.schema import Schema, schema_of
from tensorlike._spec.dtypes import TORCH_DTYPES
from tensorlike._spec.spec import Spec
from tensorlike._trees.containers import kind_of
from tensorlike._trees.walks import is_leaf
from tensorlike.tensordict._checks import Check, as_checks, refuse_options
from tensorlike.tensordict.errors import SchemaError, SchemaErrorReason, SchemaErrors

Key = str | tuple[str, ...]

_REASONS: dict[str, SchemaErrorReason] = {
    "missing": SchemaErrorReason.COLUMN_NOT_IN_DATAFRAME,
    "unexpected": SchemaErrorReason.COLUMN_NOT_IN_SCHEMA,
    "coercion": SchemaErrorReason.DATATYPE_COERCION,
    "gradient": SchemaErrorReason.CHECK_ERROR,
    "values": SchemaErrorReason.CHECK_ERROR,
    "check": SchemaErrorReason.CHECK_ERROR,
}
_ENTRY_OPTIONS = ("coerce", "title", "description", "metadata")  # which Tensor and Outline name alike
_RULE_CHECKS = {"low": "ge", "high": "le", "above": "gt", "below": "lt", "one_of": "isin", "none_of": "notin"}


class DataType:
    """A torch dtype, as `Tensor.dtype` holds it.

    >>> import tensorlike.tensordict as pa
    >>> pa.DataType("float") == torch.float32
    True
    """

    def __init__(self, dtype: object) -> None:
        resolved = torch_dtype(dtype)
        if not isinstance(resolved, torch.dtype):
            raise SpecError(f"expected a torch dtype or its name, got {quoted(dtype)}")
        self.type: torch.dtype = resolved

    def __eq__(self, other: object) -> bool:
        return self.type == getattr(other, "type", other)

    def __hash__(self) -> int:
        return hash(self.type)

    def __str__(self) -> str:
        return str(self.type)

    def __repr__(self) -> str:
        return f"DataType({self.type})"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One entry. `nullable=True` and `required=False` both let it be absent. `shape` may be shape text.

    >>> import tensorlike.tensordict as pa
    >>> pa.Tensor(dtype="float32", shape=(None, 4), checks=pa.Check.in_range(-1, 1)).dtype
    DataType(torch.float32)
    """

    dtype: Any = None
    shape: Any = None
    checks: Any = None
    nullable: bool = False
    coerce: bool = False
    name: Key | None = None
    required: bool = True
    title: str | None = None
    description: str | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", None if self.dtype is None else DataType(self.dtype))
        object.__setattr__(self, "checks", tuple(as_checks(self.checks)))
        _outline(self, None)  # a mistake shows where it was made


def _outline(tensor: Tensor, shared_dtype: DataType | None) -> Outline:
    rules = [check._rules for check in tensor.checks if check._rules is not None]
    spec = spec_of(shared_dtype or tensor.dtype, tensor.shape, tensor.nullable or not tensor.required, rules)
    notes = {name: getattr(tensor, name) for name in _ENTRY_OPTIONS}
    return make_outline(spec, checks=[check for check in tensor.checks if check._rules is None], **notes)


class TensorDictSchema:
    """The entries that a TensorDict must have. `dtype` overrides theirs, and `checks` get the whole batch.

    It cannot be changed once it is made. `schema` is the `Schema` that does the work.

    >>> import tensorlike.tensordict as pa
    >>> pa.TensorDictSchema({"action": pa.Tensor(torch.int64)}, coerce=True)({"action": torch.ones(2)})
    {'action': tensor([1, 1])}
    """

    def __init__(
        self,
        keys: Mapping[Any, Tensor] | Sequence[Key] | None = None,
        batch_size: Sequence[int | str | None] | None = None,
        dtype: object = None,
        checks: object = None,
        coerce: bool = False,
        name: str | None = None,
        title: str | None = None,
        description: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        strict: bool = False,
    ) -> None:
        if not (keys is None or isinstance(keys, (Mapping, list))):
            raise SpecError(f"keys must be a dict of Tensors or a list of names, got {quoted(keys)}")
        tensors = dict(keys) if isinstance(keys, Mapping) else {key: Tensor() for key in keys or ()}
        for key, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise SpecError(f"{key}: expected a tensorlike.tensordict.Tensor, got {quoted(tensor)}")
            if tensor.name not in (None, key):
                raise SpecError(f"{key}: the Tensor has another name, {tensor.name!r}")
        shared, whole = None if dtype is None else DataType(dtype), as_checks(checks)
        rules = tuple(check for check in whole if check._is_built_in)  # these apply to every entry
        placed = [
            (keys_of(key), _outline(dataclasses.replace(tensor, checks=tensor.checks + rules), shared))
            for key, tensor in tensors.items()
        ]
        self.batch_size = batch_size
        self.coerce = coerce
        self.strict = strict
        self.name = name
        self.title = title
        self.description = description
        self.metadata = metadata
        custom = [check for check in whole if not check._is_built_in]
        outline = make_outline(placed, checks=custom, **vars(self))
        self._keys: dict[Key, Tensor] = tensors
        self.dtype: DataType | None = shared
        self.checks: tuple[Check, ...] = tuple(whole)
        self.schema: Schema = schema_of(outline)

    @property
    def keys(self) -> Mapping[Key, Tensor]:
        """The entries by key, read-only."""
        return types.MappingProxyType(self._keys)

    def validate(
        self,
        check_obj: Batch,
        head: int | None = None,
        tail: int | None = None,
        sample: int | None = None,
        random_state: int | None = None,
        lazy: bool = False,
        inplace: bool = False,
    ) -> Batch:
        """Returns `check_obj`, or a coerced copy. Raises `SchemaError`, or `SchemaErrors` if `lazy`."""
        if not (head is None and tail is None and sample is None and random_state is None):
            partial = {"head": head, "tail": tail, "sample": sample, "random_state": random_state}
            refuse_options("validate", partial, dict.fromkeys(partial))
        result, failures = self.schema._validator.run(check_obj, lazy, None)
        if failures:
            errors = [self._error(failure, check_obj) for failure in failures]
            raise SchemaErrors(self, errors, check_obj) if lazy else errors[0]
        if inplace and result is not check_obj:
            _adopt(check_obj, result)
            return check_obj
        return result

    def __call__(self, check_obj: Batch, *args: Any, **kwargs: Any) -> Batch:
        return self.validate(check_obj, *args, **kwargs)

    def to_yaml(self, stream: object = None) -> str | None:
        """Writes to a path or an open file; with neither, returns the text."""
        return write(self, stream, "yaml", minimal=True)

    def _error(self, failure: Failure, data: object) -> SchemaError:
        key = _key(failure.path) if failure.path else None
        cases: dict[str, object] | None = None
        if failure.kind == "missing":
            cases = {"failure_case": [key]}
        elif failure.bad_count:
            indices = [index[0] if len(index) == 1 else index for index in failure.bad_indices]
            values, count = list(failure.bad_values), failure.bad_count
            cases = {"index": indices, "failure_case": values, "n_failure_cases": count}
        reason = _REASONS.get(failure.kind, SchemaErrorReason.WRONG_DATATYPE)
        return SchemaError(
            self, data, failure.message, failure_cases=cases, reason_code=reason, column_name=key
        )

    def __setattr__(self, name: str, value: object) -> None:
        if "schema" in vars(self):
            raise AttributeError("a TensorDictSchema cannot be changed; make a new one")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorDictSchema) and self.schema == other.schema

    def __hash__(self) -> int:
        return hash(self.schema)

    def __repr__(self) -> str:
        return f"TensorDictSchema(keys={list(self.keys)}, batch_size={self.batch_size})"


def _key(path: Keys) -> Key:
    if len(path) == 1:
        return path[0]
    return path


def _adopt(batch: Any, coerced: object) -> None:
    """Puts the tensors that coercion has cast into `batch` itself."""
    kind = kind_of(batch)
    if kind is None:
        raise SpecError("a traced batch cannot be coerced in place; use the result of validate instead")
    for key, new in kind.children(coerced).items():
        old = kind.children(batch)[key]
        if kind_of(old) is not None:
            _adopt(old, new)
        elif new is not old and is_leaf(new):
            if hasattr(batch, "set"):
                batch.set(key, new)
            elif isinstance(batch, (dict, list)):
                batch[key] = new
            else:
                setattr(batch, key, new)


def from_outline(outline: Outline) -> TensorDictSchema:
    """A schema that validates by the whole outline, and whose `keys` show what pandera has words for."""
    notes = {name: getattr(outline, name) for name in (*_ENTRY_OPTIONS, "strict", "name")}
    batch_size = None if outline.batch_size is None else _sizes(outline.batch_size)
    wrapper = TensorDictSchema(_tensors(outline, ()), batch_size, **notes)
    vars(wrapper)["schema"] = schema_of(outline)
    return wrapper


def _tensors(outline: Outline, at: Keys) -> dict[Key, Tensor]:
    if outline.spec is None:
        return {k: v for key, child in outline.keys.items() for k, v in _tensors(child, (*at, key)).items()}
    options = outline.spec.options
    dtypes = options.get("dtype", ())
    checks = [getattr(Check, name)(options[rule]) for rule, name in _RULE_CHECKS.items() if rule in options]
    tensor = Tensor(
        dtype=TORCH_DTYPES.get(dtypes[0]) if len(dtypes) == 1 else None,
        shape=None if options["shape"] == "..." else _sizes(options["shape"]),
        checks=checks,
        required=not outline.may_be_absent(),
        **{name: getattr(outline, name) for name in _ENTRY_OPTIONS},
    )
    return {_key(at): tensor}


def _sizes(shape: str) -> Sequence[int | str | None]:
    axes = [None if axis == "_" else int(axis) if axis.isdecimal() else axis for axis in shape.split()]
    return shape if "|" in shape else tuple(axes)


def infer_schema(tensordict: object) -> TensorDictSchema:
    """pandera's inference: exact sizes, the ranges seen in floating entries, and coercion.

    >>> import tensorlike.tensordict as pa
    >>> pa.infer_schema({"reward": torch.tensor([-1.0, 2.0])}).schema
    Schema({'reward': 'f32[2] low=-1 high=2'}, coerce=True)
    """
    batch_size = " ".join(map(str, batch_size_of(tensordict) or ())) or None
    outline = inference.infer([tensordict], ranges=True, free_batch=False)
    return from_outline(_floating_ranges(outline)._replace(coerce=True, batch_size=batch_size))


def _floating_ranges(outline: Outline) -> Outline:
    spec: Spec | None = outline.spec
    if spec is not None and not all(TORCH_DTYPES[name].is_floating_point for name in spec.options["dtype"]):
        spec = spec.replace(low=None, high=None)
    keys = {key: _floating_ranges(child) for key, child in outline.keys.items()}
    return outline._replace(spec=spec, keys=keys)


def write(schema: TensorDictSchema, target: Any, syntax: str, minimal: bool, **options: object) -> str | None:
    """Writes to a path or an open file; with neither, returns the text. `options` are `json.dumps`'s."""
    if not minimal:
        raise SpecError(
            "minimal=False is not supported: files leave out the options that are at their default"
        )
    # Files are read as Unicode, so a stream in another encoding gets escapes.
    escapes = not codecs.lookup(getattr(target, "encoding", None) or "utf-8").name.startswith("utf-")
    text = files.to_text(schema.schema._outline, syntax, **{"ensure_ascii": escapes, **options})
    if target is None:
        return text
    if hasattr(target, "write"):
        target.write(text)
    else:
        files.save(text, target)
    return None
