"""`TensorDictModel`: pandera's class form."""

import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import quoted
from tensorlike._schemas.formats.documents import require_known
from tensorlike._schemas.outline import Batch
from tensorlike.tensordict._checks import Check, as_checks, built_in, refuse_options
from tensorlike.tensordict._schema import DataType, Key, Tensor, TensorDictSchema

# Where pandera's own decorators leave their marks too, so methods that still use those are honoured.
_FIELD_MARK, _BATCH_MARK = "__check_config__", "__dataframe_check_config__"
_PARSER_MARKS = ("__parser_config__", "__dataframe_parser_config__")
_CONFIG = ("batch_size", "dtype", "coerce", "strict", "name", "title", "description", "metadata")
_COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le", "in_range", "between", "isin", "notin")
_INERT: dict[str, object] = {
    **dict.fromkeys(("unique", "regex", "ignore_na"), False),
    **dict.fromkeys(("n_failure_cases", "check_name", "dtype_kwargs", "default")),
}


@dataclasses.dataclass
class _Field:
    tensor: Tensor
    key: Key | None = None

    def __set_name__(self, owner: type[object], name: str) -> None:
        self.key = self.key or name

    def __get__(self, instance: object, owner: type[object]) -> Key | None:
        return self.key


def Field(
    *,
    dtype: object = None,
    shape: object = None,
    checks: object = None,
    no_nan: bool = False,
    no_inf: bool = False,
    nullable: bool = False,
    required: bool = True,
    coerce: bool = False,
    raise_warning: bool = False,
    alias: Key | None = None,
    title: str | None = None,
    description: str | None = None,
    metadata: Mapping[str, object] | None = None,
    **comparisons: object,
) -> Any:
    """One entry of a model. `comparisons` are named as `Check`'s are: `ge`, `in_range`, `isin` and so on.

    >>> import tensorlike.tensordict as pa
    >>> class Step(pa.TensorDictModel):
    ...     action: torch.int64 = pa.Field(shape=(None,), ge=0)
    >>> Step.to_schema().schema
    Schema({'action': 'i64[_] low=0'})
    """
    refuse_options("Field", {k: v for k, v in comparisons.items() if k not in _COMPARISONS}, _INERT)
    options = {"raise_warning": raise_warning}
    stated = [built_in(name, {}, options) for name, on in (("no_nan", no_nan), ("no_inf", no_inf)) if on]
    for name, value in comparisons.items():
        if name in _COMPARISONS and value is not None:
            arguments = () if isinstance(value, dict) else value if isinstance(value, tuple) else (value,)
            keywords = value if isinstance(value, dict) else {}
            stated.append(getattr(Check, name)(*arguments, **keywords, **options))
    every = stated + as_checks(checks)
    tensor = Tensor(dtype, shape, every, nullable, coerce, None, required, title, description, metadata)
    return _Field(tensor, alias)


@dataclasses.dataclass
class _Method:
    check_fn: Callable[..., object]
    check_kwargs: dict[str, Any]
    fields: tuple[object, ...] = ()
    regex: bool = False


def check(*fields: object, regex: bool = False, **check_kwargs: object) -> Callable[[object], Any]:
    """Makes a method `(cls, tensor)` a check of the named fields.

    >>> import tensorlike.tensordict as pa
    >>> class Step(pa.TensorDictModel):
    ...     reward: torch.float32
    ...     @pa.check("reward")
    ...     def is_clipped(cls, reward):
    ...         return reward.abs() <= 1
    """
    return lambda method: _marked(method, _FIELD_MARK, check_kwargs, fields, regex)


def dataframe_check(method: object = None, **check_kwargs: object) -> Any:
    """Makes a method `(cls, batch)` a check of the whole batch.

    >>> import tensorlike.tensordict as pa
    >>> class Interval(pa.TensorDictModel):
    ...     @pa.dataframe_check
    ...     def is_ordered(cls, batch):
    ...         return batch["low"] <= batch["high"]
    """
    if method is None:
        return lambda later: dataframe_check(later, **check_kwargs)
    return _marked(method, _BATCH_MARK, check_kwargs, (), False)


def _marked(
    method: Any, mark: str, options: dict[str, object], fields: tuple[object, ...], regex: bool
) -> object:
    function = getattr(method, "__func__", method)
    marked: object = classmethod(function)
    setattr(marked, mark, _Method(function, options, fields, regex))
    return marked


class TensorDictModel:
    """A schema written as a class, with a dtype for each annotation.

    >>> import tensorlike.tensordict as pa
    >>> class Step(pa.TensorDictModel):
    ...     obs: torch.float32 = pa.Field(shape=(None, 4))
    >>> batch = Step.validate({"obs": torch.zeros(8, 4)})
    """

    _schema: ClassVar[TensorDictSchema] = TensorDictSchema()

    class Config:
        """Options of the whole schema; a subclass inherits those that it does not set."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in inspect.get_annotations(cls):
            if not name.startswith("_") and name not in vars(cls):
                setattr(cls, name, _Field(Tensor(), name))
        cls._schema = _build(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.validate(*args, **kwargs)

    @classmethod
    def to_schema(cls) -> TensorDictSchema:
        """The schema that the fields, the checks and `Config` describe."""
        return cls._schema

    @classmethod
    def validate(cls, check_obj: Batch, *args: Any, **kwargs: Any) -> Batch:
        """As `TensorDictSchema.validate`."""
        return cls._schema.validate(check_obj, *args, **kwargs)

    @classmethod
    def to_yaml(cls, stream: object = None) -> str | None:
        """As `TensorDictSchema.to_yaml`."""
        return cls._schema.to_yaml(stream)


def _build(model: type[object]) -> TensorDictSchema:
    attributes: dict[str, object] = {}
    annotations: dict[str, object] = {}
    config: dict[str, Any] = {}
    for base in reversed(model.__mro__[:-1]):
        attributes.update(vars(base))
        annotations.update(inspect.get_annotations(base, eval_str=True))
        for layer in reversed(vars(base).get("Config", object).__mro__[:-1]):
            config.update({name: value for name, value in vars(layer).items() if not name.startswith("_")})
    require_known(config, _CONFIG)
    keys: dict[Key, Tensor] = {}
    for name, value in attributes.items():
        if isinstance(value, _Field):
            keys[value.key or name] = _annotated(value.tensor, annotations.get(name, torch.Tensor), name)
        elif any(hasattr(value, mark) for mark in _PARSER_MARKS):
            raise SpecError(f"{name}: parsers are not supported")
        elif not (name.startswith("_") or name == "Config" or inspect.isroutine(value)):
            raise SpecError(f"{name}: expected a tensorlike.tensordict.Field, got {quoted(value)}")
    whole = []
    for value in attributes.values():
        if hasattr(value, _BATCH_MARK):
            whole.append(_check(model, getattr(value, _BATCH_MARK)))
        if hasattr(value, _FIELD_MARK):
            method = getattr(value, _FIELD_MARK)
            for key in _checked_keys(method, list(keys)):
                keys[key] = dataclasses.replace(keys[key], checks=(*keys[key].checks, _check(model, method)))
    return TensorDictSchema(keys, checks=whole, **config)


def _annotated(tensor: Tensor, annotation: object, name: str) -> Tensor:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        others = [option for option in typing.get_args(annotation) if option is not type(None)]
        if len(others) == 1:
            return _annotated(dataclasses.replace(tensor, required=False), others[0], name)
    if annotation in (Any, torch.Tensor, DataType):
        return tensor
    if tensor.dtype not in (None, DataType(annotation)):
        raise SpecError(f"{name}: annotated as {annotation}, but its Field says {tensor.dtype}")
    return dataclasses.replace(tensor, dtype=annotation)


def _check(model: type[object], method: _Method) -> Check:
    return Check(types.MethodType(method.check_fn, model), **method.check_kwargs)


def _checked_keys(method: _Method, keys: list[Key]) -> list[Key]:
    found: list[Key] = []
    for field in method.fields:
        wanted = field.key if isinstance(field, _Field) else field
        matches = [
            key for key in keys if (re.match(str(wanted), str(key)) if method.regex else key == wanted)
        ]
        if not matches:
            raise SpecError(f"{method.check_fn.__name__} checks {wanted!r}, which is not a field")
        found += matches
    if not found:
        raise SpecError(f"{method.check_fn.__name__} names no field to check")
    return list(dict.fromkeys(found))
