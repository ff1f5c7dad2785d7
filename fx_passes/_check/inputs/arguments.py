"""Makes the arguments of a function, and the objects among them, from annotations and defaults."""

import dataclasses
import functools
import inspect
import re
import types
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from typing_extensions import is_protocol

from fx_passes._check.findings import GIVE_EXAMPLE, GIVE_FACTORY
from fx_passes._check.inputs import names
from fx_passes._check.inputs.choices import CannotBuild, Choices
from fx_passes._check.inputs.guards import BodyGuards
from fx_passes._check.inputs.models import KeptModels
from fx_passes._check.inputs.signatures import NONE, UNKNOWN, Field, Form, fields_of
from fx_passes._check.inputs.tensors import make_tensor
from fx_passes._sandbox.arguments import CallArguments
from tensorlike._internal import ParsedSpec, parsed_spec

_DEEPEST = 4
_FRACTIONS = (0.5, 1.0, 0.1, 2.0)
_FRACTION = r"drop|eps|rate|gamma|lam|alpha|beta|tau|momentum|temp|scale|coef|clip|discount|^(p|lr)$"
_STARS: tuple[object, ...] = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY_TENSOR: ParsedSpec = parsed_spec("[...]")
_Make = Callable[[], object]


class Subject(Protocol):
    """What the builder needs to know of the function that is checked."""

    @property
    def size_names(self) -> frozenset[str]: ...
    @property
    def guards(self) -> BodyGuards | None: ...
    def words_for(self, name: str) -> list[str]: ...
    def keys_of(self, path: str) -> list[str]: ...
    def is_own(self, cls: type[object]) -> bool: ...
    def factory_of(self, cls: type[object]) -> Callable[..., object] | None: ...


class _Slot(NamedTuple):
    """Where a value is needed."""

    name: str
    path: str  # such as `batch.reward`, or `Critic.hidden` in a constructor
    scope: Mapping[str, object]  # the values beside it
    default: object = Parameter.empty

    def item(self, key: int | str) -> "_Slot":
        return _Slot(f"{self.name}[{key}]", f"{self.path}[{key!r}]", self.scope)


class Builder:
    """Makes the values of one call."""

    def __init__(self, subject: Subject, choices: Choices, kept: KeptModels) -> None:
        self._subject = subject
        self._choices = choices
        self._kept = kept
        self._building: list[type[object]] = []

    def arguments(self, fields: Sequence[Field], prefix: str, given: Mapping[str, object]) -> CallArguments:
        """A value for each field that is not `given`. Those that stay at their default are left out."""
        scope = {each.name: each.default for each in fields if each.default is not Parameter.empty} | dict(
            given
        )
        # Tensors come last, since their shapes may depend on the rest.
        for field in sorted(
            fields, key=lambda each: (self._is_tensor(each, prefix), each.forms == (UNKNOWN,))
        ):
            around = {"self": types.SimpleNamespace(**scope), **scope} if prefix else scope
            slot = _Slot(field.name, prefix + field.name, around, field.default)
            if field.name in given or field.kind is Parameter.VAR_KEYWORD:
                continue
            if field.kind is Parameter.VAR_POSITIONAL:
                scope[field.name] = () if field.forms == (UNKNOWN,) else self._items(field.forms, slot)
            else:
                scope[field.name] = self._value(field.forms, slot)
        return _call(fields, scope)

    def _is_tensor(self, field: Field, prefix: str) -> bool:
        guards = self._subject.guards
        is_guarded = guards is not None and any(
            each.path.startswith(prefix + field.name) for each in guards.found
        )
        return is_guarded or _holds_tensors(field.forms)

    def instance(self, cls: type[object], path: str) -> object:
        """An object from its factory, or else from its constructor."""
        choices = self._choices
        make: Callable[..., object] = self._subject.factory_of(cls) or cls
        if make is cls and (inspect.isabstract(cls) or is_protocol(cls)):
            raise CannotBuild(f"{cls.__name__} is abstract", GIVE_FACTORY)
        if cls in self._building or len(self._building) == _DEEPEST:
            raise CannotBuild(f"{cls.__name__} is built from objects that nest too deeply", GIVE_FACTORY)
        if make is cls and not self._subject.is_own(cls):
            # A library's other classes may open a file or a connection.
            if not issubclass(cls, (nn.Module, Distribution)) and not cls.__name__.endswith("Config"):
                raise CannotBuild(f"nothing says which {cls.__name__} to pass as {path}")
            choices.doubts.append(f"{path} is a made-up {cls.__name__}")
        outer, choices.in_constructor = choices.in_constructor, True
        self._building.append(cls)
        try:
            call = self.arguments(fields_of(make), f"{path}.", {})
            built = self._kept.build(make, call, choices, is_part=len(self._building) > 1)
        except CannotBuild as error:
            raise CannotBuild(
                str(error), GIVE_FACTORY if error.remedy == GIVE_EXAMPLE else error.remedy
            ) from None
        finally:
            self._building.pop()
        choices.in_constructor = outer
        self.adopt(built)
        return built

    def adopt(self, built: object) -> None:
        """Learns the sizes of an object, and puts it in the mode that is to be tried."""
        self._choices.learn(built)
        if isinstance(built, nn.Module) and not self._building:
            built.train(self._choices.pick("mode", ("train", "eval"), "option") == 0)

    def _value(self, forms: Sequence[Form], slot: _Slot) -> object:
        """Each member of a union is an option. A made-up one is used only for want of any other."""
        has_default = slot.default is not Parameter.empty
        forms = self._forms_for(forms, slot)
        sure = [form for form in forms if self._is_sure(form, slot)]
        if not has_default and all(form == NONE for form in sure):
            sure = [form for form in forms if form != NONE][:1] + sure
        makers: dict[str, _Make] = {_label(slot.default): lambda: self._default(slot)} if has_default else {}
        if (switched_on := _switched_on(slot, self._choices.in_constructor)) is not None:
            makers[repr(switched_on)] = lambda: self._default(slot._replace(default=switched_on))
        for form in sorted(sure, key=lambda form: (form == NONE, form.spec is None)):
            label = _label(form.constant) if form.constant is not Parameter.empty else _form_label(form)
            if (
                form.constant is not Parameter.empty
                or type(slot.default) is not form.origin
                or dataclasses.is_dataclass(form.origin)
            ):
                makers.setdefault(label, functools.partial(self._make, form, slot))
        return [*makers.values()][self._choices.pick(slot.path, [*makers], "option")]()

    def _forms_for(self, forms: Sequence[Form], slot: _Slot) -> list[Form]:
        """Adds what guards, the default and the comparisons in the code say about an argument."""
        guards, found = self._subject.guards, []
        for form in forms:
            is_tensor = form.spec is not None or form.origin in (Tensor, Any)
            if is_tensor and guards is not None:
                form = form._replace(spec=guards.refined(form.spec, slot.path, self._choices, slot.scope))
            if form == UNKNOWN and isinstance(slot.default, bool):
                found.append(Form(bool, constant=not slot.default))
            elif form.constant is Parameter.empty and (
                form.origin is str or (form == UNKNOWN and isinstance(slot.default, str))
            ):
                found += [Form(str, constant=word) for word in self._subject.words_for(slot.name)] or [form]
            else:
                found += [form, *[NONE][: form.spec is not None and form.spec.optional]]
        return found

    def _is_sure(self, form: Form, slot: _Slot) -> bool:
        if (
            form.constant is not Parameter.empty
            or form.spec is not None
            or dataclasses.is_dataclass(form.origin)
        ):
            return True
        if form.arguments and _is_a(form.origin, abc.Iterable):
            parts = [part for forms in form.arguments[_is_a(form.origin, abc.Mapping) :] for part in forms]
            return _holds_tensors(parts) and all(self._is_sure(part, slot) for part in parts)
        return form.origin in (int, float) and (
            slot.default in (None, Parameter.empty) if not isinstance(slot.default, Tensor) else False
        )

    def _is_an_axis(self, name: str) -> bool:
        """Whether the annotations have a size of this name, or of its stem, as `layers` is of `n_layers`."""
        return any(each == name or names.namesake(each, [name]) for each in self._subject.size_names)

    def _default(self, slot: _Slot) -> object:
        default, choices = slot.default, self._choices
        if isinstance(default, (str, torch.device)) and re.fullmatch(r"(cuda|mps)(:\d)?", str(default)):
            return type(default)("cpu")
        if dataclasses.is_dataclass(default) or isinstance(default, nn.Module):
            choices.learn(default)
        is_size = self._is_an_axis(slot.name) or (
            names.is_size_like(slot.name)
            and (choices.in_constructor or not names.usual_values(slot.name, False))
        )
        choices.has_zero_default |= type(default) is int and default == 0 and is_size
        if type(default) is int and default > 0 and is_size:
            known = choices.sizes.get(slot.name)
            return choices.size(slot.name if known is None else slot.path, "default", default)
        return default

    def _make(self, form: Form, slot: _Slot) -> object:
        choices, origin = self._choices, form.origin
        if form.constant is not Parameter.empty:
            return form.constant
        if form.spec is not None or origin is Tensor:
            return make_tensor(form.spec or _ANY_TENSOR, slot.path, choices, slot.scope)
        if origin is Any or not isinstance(origin, type):
            return self._unannotated(slot)
        if origin is int:
            return self._integer(slot)
        if origin is float:
            return _FRACTIONS[choices.pick(f"value of {slot.path}", [*map(str, _FRACTIONS)], "guess")]
        if origin in _PLAIN:
            return "cpu" if "device" in slot.name and origin is str else _PLAIN[origin]()
        if origin in (nn.Module, abc.Callable):
            choices.doubts.append(f"nothing says what {slot.path} does")
            return nn.Identity()
        if origin is type and form.arguments and form.arguments[0][0].origin is nn.Module:
            choices.doubts.append(f"nothing says what {slot.path} does")
            return nn.Identity
        if _is_a(origin, abc.Iterable) and origin.__module__ in (
            "builtins",
            "collections",
            "collections.abc",
            "torch",
        ):
            return self._container(origin, form.arguments, slot)
        return self.instance(origin, slot.path)

    def _integer(self, slot: _Slot) -> int:
        choices, name = self._choices, slot.name
        usual = () if self._is_an_axis(name) else names.usual_values(name, choices.in_constructor)
        if usual:
            return usual[choices.pick(f"value of {slot.path}", [*map(str, usual)], "guess")]
        if name.endswith("]"):
            return choices.size(name, "unnamed")
        return choices.size(
            name, "constructor" if choices.in_constructor else "argument", choices.attributes.get(name)
        )

    def _unannotated(self, slot: _Slot) -> object:
        choices, name = self._choices, slot.name.lower()
        is_count = names.is_size_like(name) or names.usual_values(name, choices.in_constructor)
        if slot.name in self._subject.size_names or (is_count and choices.in_constructor):
            return self._integer(slot)
        if "device" in name:
            return "cpu"
        if re.search(r"^(config|cfg|conf|args|opts?|options|h?params|env)$", name):
            raise CannotBuild(f"no annotation describes {slot.path}")
        likeliest = (
            float if re.search(_FRACTION, name) else int if choices.in_constructor or is_count else Tensor
        )
        kinds = [*dict.fromkeys((likeliest, int, float, Tensor, nn.Module))]
        kind = kinds[choices.pick(f"type of {slot.path}", [each.__name__ for each in kinds], "guess")]
        if kind is not likeliest:
            choices.doubts.append(f"no annotation describes {slot.path}")
        return self._make(Form(kind), slot)

    def _container(self, origin: type[Any], arguments: Sequence[Sequence[Form]], slot: _Slot) -> object:
        if _is_a(origin, abc.Mapping):
            keys = (
                self._subject.keys_of(slot.path)
                or ["a", "b"][: 2 * bool(arguments and _holds_tensors(arguments[-1]))]
            )
            return {
                key: self._value(arguments[-1] if arguments else (UNKNOWN,), slot.item(key)) for key in keys
            }
        if origin is tuple and arguments and arguments[-1][0].constant is not ...:
            return tuple(self._value(forms, slot.item(index)) for index, forms in enumerate(arguments))
        items = self._items(
            arguments[0] if arguments else (Form(int) if origin is torch.Size else UNKNOWN,), slot
        )
        return (
            iter(items)
            if _is_a(origin, abc.Iterator)
            else items
            if inspect.isabstract(origin)
            else origin(items)
        )

    def _items(self, forms: Sequence[Form], slot: _Slot) -> list[object]:
        count = self._choices.size(f"len({slot.path})", "unnamed", 2)
        return [self._value(forms, slot.item(index)) for index in range(min(count, 64))]


_PLAIN: dict[object, _Make] = {
    str: lambda: "text",
    bytes: lambda: b"text",
    torch.device: lambda: torch.device("cpu"),
    torch.dtype: torch.get_default_dtype,
    torch.Generator: torch.Generator,
}


def _switched_on(slot: _Slot, in_constructor: bool) -> float | None:
    """Another value for a default that leaves a part of the code unused, as a rate of 0 or one layer does."""
    if type(slot.default) is float and slot.default == 0:
        return 0.25
    is_one_layer = type(slot.default) is int and slot.default == 1 and slot.name.endswith("layers")
    return 2 if is_one_layer and in_constructor else None


def _call(fields: Sequence[Field], values: Mapping[str, object]) -> CallArguments:
    """Passes by position what has no default, since a decorator may hand on only `*args`."""
    has_star = any(each.kind is Parameter.VAR_POSITIONAL and values.get(each.name) for each in fields)
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for field in fields:
        value: Any = values.get(field.name)
        if field.kind in _STARS:
            args += value if field.kind is Parameter.VAR_POSITIONAL else ()
            kwargs |= (value or {}) if field.kind is Parameter.VAR_KEYWORD else {}
        elif field.kind is Parameter.POSITIONAL_ONLY or (
            field.kind is Parameter.POSITIONAL_OR_KEYWORD and (has_star or field.default is Parameter.empty)
        ):
            args.append(value)
        elif value is not field.default:
            kwargs[field.name] = value
    return CallArguments(tuple(args), kwargs)


def _is_a(origin: object, base: type[object]) -> bool:
    return isinstance(origin, type) and issubclass(origin, base)


def _holds_tensors(forms: Sequence[Form]) -> bool:
    return any(
        form.spec is not None or form.origin is Tensor or any(map(_holds_tensors, form.arguments))
        for form in forms
    )


def _label(value: object) -> str:
    """Text for a value, which is the same in every run."""
    if value is None or isinstance(value, (bool, int, float, str, torch.dtype)):
        return str(value) if hasattr(value, "name") else repr(value)
    return str(value) if hasattr(type(value), "__members__") else "its default"


def _form_label(form: Form) -> str:
    if form.spec is not None:
        return form.spec.text.partition("]")[0] + "]"
    inner = ", ".join(" | ".join(map(_form_label, forms)) for forms in form.arguments)
    return getattr(form.origin, "__name__", "...") + (inner and f"[{inner}]")
