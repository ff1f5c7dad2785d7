"""Reads parameters and their annotations into the forms from which values are made."""

import dataclasses
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import typing_extensions
from typing_extensions import is_typeddict

from tensorlike._internal import (
    HintNamespace,
    ParsedSpec,
    PatternReader,
    annotations_of,
    contract_of,
    parsed_spec,
    signature_of,
)

_WRAPPERS = ("Annotated", "Final", "Required", "NotRequired", "ReadOnly")
_DEEPEST = 8


class Form(NamedTuple):
    """One member of an annotation's union: a Spec, a constant, or a class with its type arguments."""

    origin: object  # the class; `Any` if nothing is known
    arguments: "tuple[tuple[Form, ...], ...]" = ()
    spec: ParsedSpec | None = None
    constant: object = Parameter.empty


UNKNOWN = Form(Any)
NONE = Form(types.NoneType, constant=None)


class Field(NamedTuple):
    """A parameter of a function or of a constructor."""

    name: str
    forms: tuple[Form, ...]
    default: object  # `Parameter.empty` if it has none
    kind: object = Parameter.KEYWORD_ONLY


@functools.cache
def fields_of(target: Callable[..., object]) -> tuple[Field, ...]:
    """The parameters of a function or a class, and those that its `**kwargs` must pass on to a base."""
    if not isinstance(target, type):
        return _read(signature_of(target), [_namespace(_plain(target).__globals__)])
    namespaces = [
        _namespace(vars(sys.modules[base.__module__]), base)
        for base in target.__mro__
        if base.__module__ in sys.modules
    ]
    if is_typeddict(target):
        written = annotations_of(target).items()
        return tuple(Field(name, _forms_in(each, namespaces), Parameter.empty) for name, each in written)
    if hasattr(target, "__signature__") or issubclass(target, tuple):
        return _read(signature_of(target), namespaces)
    fields: dict[str, Field] = {}
    for base in target.__mro__:
        if inspect.isfunction(initializer := vars(base).get("__init__")):
            own = _read(
                signature_of(initializer),
                [_namespace(_plain(initializer).__globals__, base), *namespaces],
            )[1:]
            inherited = [
                each._replace(kind=Parameter.KEYWORD_ONLY)
                for each in own
                if each.default is Parameter.empty and each.kind is not Parameter.VAR_POSITIONAL
            ]
            fields |= {each.name: each for each in (inherited if fields else own) if each.name not in fields}
            if not any(each.kind is Parameter.VAR_KEYWORD for each in own) or not _only_passes_on(
                initializer
            ):
                break
    return tuple(fields.values())


def _only_passes_on(initializer: types.FunctionType) -> bool:
    """Whether it gives its base nothing but stars, so that what the base requires must come from us."""
    try:
        return any(
            call in "".join(inspect.getsource(initializer).split())
            for call in ("__init__(*", "__init__(self,*")
        )
    except OSError:
        return False


def _plain(function: Any) -> types.FunctionType:
    inner = inspect.unwrap(getattr(function, "__func__", function))
    contract = contract_of(inner)
    found: types.FunctionType = inner if contract is None else inspect.unwrap(contract.function)
    return found


def _namespace(globals_: dict[str, object], owner: type[object] | None = None) -> HintNamespace:
    return HintNamespace(globals_, {}, {} if owner is None else dict(vars(owner)))


def _read(signature: inspect.Signature, namespaces: list[HintNamespace]) -> tuple[Field, ...]:
    parameters = signature.parameters.values()
    return tuple(
        Field(each.name, _forms_in(each.annotation, namespaces), each.default, each.kind)
        for each in parameters
    )


def _forms_in(annotation: object, namespaces: list[HintNamespace]) -> tuple[Form, ...]:
    """A dataclass repeats the fields of its bases, whose quoted names belong to their modules."""
    attempts = (_forms(annotation, namespace, _DEEPEST) for namespace in namespaces)
    return next((forms for forms in attempts if forms != (UNKNOWN,)), (UNKNOWN,))


def _forms(annotation: Any, namespace: HintNamespace, depth: int) -> tuple[Form, ...]:
    def inner(part: object) -> tuple[Form, ...]:
        return _forms(part, namespace, depth - 1) if depth else (UNKNOWN,)

    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is None or annotation is types.NoneType:
        return (NONE,)
    if isinstance(annotation, (str, typing.ForwardRef)):
        try:
            text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
            return inner(namespace.evaluate(text, final=True))
        except Exception:  # noqa: BLE001  # the user's own expression
            return (UNKNOWN,)
    if origin in (Union, types.UnionType):
        return tuple(form for member in arguments for form in inner(member))
    if (spec := _spec_of(annotation, namespace)) is not None:
        return (Form(Any, spec=spec), *[NONE][: spec.optional])
    if origin is Annotated or getattr(origin, "_name", None) in _WRAPPERS:
        return inner(arguments[0])
    if origin in (typing.Literal, typing_extensions.Literal):
        return tuple(Form(type(value), constant=value) for value in arguments)
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        return tuple(Form(annotation, constant=member) for member in annotation) or (UNKNOWN,)
    if annotation is bool:
        return Form(bool, constant=False), Form(bool, constant=True)
    if isinstance(annotation, dataclasses.InitVar):
        return inner(annotation.type)
    if isinstance(annotation, typing.TypeVar):
        return inner(next(iter(annotation.__constraints__), annotation.__bound__ or Any))
    if type(origin or annotation).__name__ in ("TypeAliasType", "NewType"):
        return inner(getattr(annotation, "__supertype__", None) or annotation.__value__)
    if annotation in (Parameter.empty, object, Any) or not isinstance(origin or annotation, type):
        return (Form(..., constant=...) if annotation is ... else UNKNOWN,)
    return (
        Form(origin or annotation, tuple(inner(part) for part in arguments if not isinstance(part, list))),
    )


def _spec_of(annotation: object, namespace: HintNamespace) -> ParsedSpec | None:
    if get_origin(annotation) is not Annotated and not hasattr(annotation, "dim_str"):
        return None
    reader = PatternReader(namespace)
    pattern = reader.pattern(reader.hint(annotation))
    return parsed_spec(pattern) if isinstance(pattern, str) else None
