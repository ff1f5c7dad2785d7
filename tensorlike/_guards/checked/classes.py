"""`@checked` on a class: each new instance is held to the Specs of its fields."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, NamedTuple, TypeAlias

from typing_extensions import is_protocol, is_typeddict

from tensorlike._base.errors import SpecError
from tensorlike._base.origin import Origin
from tensorlike._base.signatures import annotations_of, signature_of
from tensorlike._base.torch_private import compile_time, inline_only
from tensorlike._guards.annotations import namespaces
from tensorlike._guards.annotations.hints import Hint
from tensorlike._guards.annotations.namespaces import HintNamespace, Locals, keep_locals
from tensorlike._guards.annotations.reader import PatternReader, braced_names
from tensorlike._guards.annotations.resolver import has_declared_fields, is_record
from tensorlike._guards.bindings import Bindings
from tensorlike._guards.checked.contract import refuse_inner_streams
from tensorlike._guards.checked.methods import check_methods
from tensorlike._guards.checked.pydantic_fields import validate_after
from tensorlike._match.patterns import ALL, OWN_NAMES, Pattern, braced_value

# On an `__init__` that checks, since a tracer may put the old one back. Holds the class; a copy is another.
_CHECKS = "_tensorlike_checks"
_ONLY_WRAPS = "_tensorlike_only_wraps"  # on our `__new__`: whether the class had none of its own
_MakeReader: TypeAlias = Callable[..., PatternReader]
_Check: TypeAlias = Callable[[object, tuple[object, ...], dict[str, object]], object]


class _InstanceDemands(NamedTuple):
    """What the annotations of a class demand of each new instance."""

    fields: "Pattern | None"
    init_only: tuple[tuple[str, Pattern], ...]
    braced: tuple[str, ...]
    parameters: tuple[str, ...]  # those of `__init__` that can be given by position
    origin: Origin


def _read(cls: type[object], file: str, line: int, reader: PatternReader) -> _InstanceDemands:
    pattern = reader.pattern(Hint(cls))
    init_only = [
        (field.name, part)
        for field in reader.fields(Hint(cls))
        if field.is_init_only and (part := reader.field_pattern(field)) is not None
    ]
    fields = pattern[1] if pattern is not None and pattern[0] == OWN_NAMES else pattern
    parts = [part for part in (fields, *dict(init_only).values()) if part is not None]
    for part in parts:
        refuse_inner_streams(part, cls.__name__, is_outermost=False)
    return _InstanceDemands(
        fields,
        tuple(init_only),
        tuple(braced_names((ALL, *parts))),
        tuple(signature_of(cls.__init__).parameters)[1:] if init_only else (),
        Origin(cls.__name__, file, line, cls.__qualname__.rpartition("<locals>.")[2]),
    )


def _checker(file: str, line: int, make_reader: _MakeReader) -> _Check:
    """A check for a class and its subclasses. Dynamo lets an `__init__` close over functions, not objects."""
    known: dict[type[object], _InstanceDemands] = {}

    @compile_time()
    def demands(cls: type[object]) -> _InstanceDemands:
        return known.get(cls) or known.setdefault(cls, _read(cls, file, line, make_reader(final=True)))

    @inline_only
    def check(instance: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        fields, init_only, braced, parameters, origin = demands(type(instance))
        bindings = Bindings({})
        if braced:
            bindings.give({name: braced_value(name, instance, {"self": instance}) for name in braced})
        for name, pattern in init_only:
            # Not `zip`, whose `strict=False` the dynamo of torch 2.9 takes for True.
            given = {**{key: args[index] for index, key in enumerate(parameters[: len(args)])}, **kwargs}
            if name in given or hasattr(instance, name):  # the class holds the default
                value = given[name] if name in given else getattr(instance, name)
                bindings.enforce(value, pattern, origin.named(f"{origin.label}.{name}"))
        if fields is not None:
            bindings.enforce(instance, fields, origin)
        return instance

    return check


def check_class(cls: type[object], frame: FrameType, locals_: Locals) -> None:
    """Changes `cls` in place. `frame` is the one that applies the decorator."""
    # Dynamo may make a named tuple without running any of its code.
    if is_typeddict(cls) or is_protocol(cls) or issubclass(cls, tuple):
        raise SpecError(
            f"{cls.__name__} has no constructor that could check it; "
            "make it a dataclass, or put @checked on the functions that take it"
        )
    namespace = HintNamespace(frame.f_globals, {**locals_, cls.__name__: cls}, dict(vars(cls)))
    reader = PatternReader(namespace, final=False)
    has_methods = check_methods(cls, locals_)
    has_fields = is_record(cls) or reader.may_hold_specs(annotations_of(cls).values())
    if not has_fields and not has_methods:
        raise SpecError(f"{cls.__name__} is not a dataclass, and no field or method of its own has a Spec")
    check = check_instances(cls, frame, locals_) if has_fields else None
    _on_subclass(cls, check)


def check_instances(
    cls: type[object], frame: FrameType, locals_: Locals, make_reader: _MakeReader = PatternReader
) -> _Check | None:
    """Has the fields checked after construction. Returns the check, if a subclass must be given it anew."""
    keep_locals(cls, locals_)
    with contextlib.suppress(NameError):  # so that a malformed Spec is reported where it is written
        _read(cls, "", 0, make_reader(final=False))
    check = _checker(frame.f_code.co_filename, frame.f_lineno, make_reader)
    if hasattr(cls, "__pydantic_fields__"):
        validate_after(cls, lambda instance: check(instance, (), {}))
        return None
    if "__init__" in vars(cls) and has_declared_fields(cls):
        _wrap_init(cls, check)
    else:
        _wrap_init_on_first_use(cls, check)
    return check


def _on_subclass(cls: Any, check: _Check | None) -> None:
    """Checks the methods of each later subclass, and with `check` its constructor."""
    own: classmethod[object, ..., None] | None = vars(cls).get("__init_subclass__")

    def __init_subclass__(subclass: type[object], /, **options: object) -> None:
        if own is None:
            is_heir = cls in subclass.__mro__
            holder: Any = cls if is_heir else _holder(subclass, __init_subclass__, "__init_subclass__")
            super(holder, subclass).__init_subclass__(**options)
        else:
            own.__get__(None, subclass)(**options)
        locals_ = namespaces.class_statement_locals()
        check_methods(subclass, locals_)
        if check is not None:
            keep_locals(subclass, locals_)
            _wrap_init_on_first_use(subclass, check)

    cls.__init_subclass__ = classmethod(__init_subclass__)


def _holder(cls: type[object], function: object, name: str) -> type[object]:
    """The base that has `function`. It is looked up, since `slots=True` replaces a class with a copy."""
    return next(base for base in cls.__mro__ if getattr(vars(base).get(name), "__func__", None) is function)


def _wrap_init_on_first_use(cls: Any, check: _Check) -> None:
    """`@dataclass` gives a class its `__init__` after any hook has run, so `__new__` wraps that."""
    own: staticmethod[..., object] | None = vars(cls).get("__new__")
    if hasattr(getattr(own, "__func__", None), _ONLY_WRAPS):  # a copy, made for `slots=True`
        return
    wrap_init: Callable[[type[object]], bool] = compile_time()(lambda kind: _wrap_init(kind, check))

    @compile_time()
    def next_new(kind: type[object]) -> Callable[..., object] | None:
        """The `__new__` that would have run without ours; None for that of `object`."""
        ours = kind.__mro__.index(_holder(kind, vars(cls)["__new__"].__func__, "__new__"))
        later = (base.__new__ for base in kind.__mro__[ours + 1 : -1] if "__new__" in vars(base))
        return next((new for new in later if not getattr(new, _ONLY_WRAPS, False)), None)

    def __new__(kind: type[object], *args: object, **kwargs: object) -> object:
        wrap_init(kind)
        create = next_new(kind) if own is None else own.__func__
        return object.__new__(kind) if create is None else create(kind, *args, **kwargs)

    vars(__new__)[_ONLY_WRAPS] = own is None
    cls.__new__ = staticmethod(inline_only(__new__, callees_too=False))
    if own is None and not hasattr(cls, "__signature__"):
        cls.__signature__ = _SignatureOfInit()


class _SignatureOfInit:
    """Makes `inspect.signature` of a class show its `__init__`, and not the `__new__` that we added."""

    def __get__(self, instance: object, owner: type[object]) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")
        return signature_of(MethodType(owner.__init__, owner))


def _wrap_init(cls: Any, check: _Check) -> bool:
    """Makes the `__init__` of `cls` end with `check`, unless it does already."""
    if _has_checked_init(cls):
        return False
    own: Callable[..., None] | None = vars(cls).get("__init__")

    @functools.wraps(cls.__init__)
    def __init__(self: object, /, *args: object, **kwargs: object) -> None:
        if own is None:
            super(cls, self).__init__(*args, **kwargs)
        else:
            own(self, *args, **kwargs)
        # The `__init__` of a subclass may set further fields, so the check is left to it.
        if type(self) is cls or not _has_checked_init(type(self)):
            check(self, args, kwargs)

    setattr(__init__, _CHECKS, cls)
    cls.__init__ = inline_only(__init__, callees_too=False)
    return True


@compile_time()
def _has_checked_init(cls: type[object]) -> bool:
    return getattr(vars(cls).get("__init__"), _CHECKS, None) is cls
