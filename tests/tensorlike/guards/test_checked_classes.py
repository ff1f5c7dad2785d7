"""`@checked` on classes and their subclasses, and Specs that pydantic enforces."""

import copy
import dataclasses
import inspect
from typing import Annotated, ClassVar, Generic, NamedTuple, TypedDict, TypeVar

import attrs
import pydantic
import pytest
import torch
from torch import Tensor, nn, ones
from torch.fx import symbolic_trace

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tests.support import reloaded
from tests.tensorlike.captures import CAPTURES, captured

N = Annotated[Tensor, Spec("n")]
ONE, TWO = ones(1), ones(2)
T = TypeVar("T")
TENSORS = pydantic.ConfigDict(arbitrary_types_allowed=True)


@tl.checked
@dataclasses.dataclass
class Base:
    a: N


@tl.checked
@dataclasses.dataclass(frozen=True, slots=True)
class FrozenBase:
    a: N


@dataclasses.dataclass
class Child(Base):
    b: N


@dataclasses.dataclass
class Grandchild(Child):
    weight: float = 1.0


@tl.checked
@dataclasses.dataclass
class CheckedChild(Base):
    b: N


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenChild(FrozenBase):
    b: N


class OwnInit(Base):
    b: N

    def __init__(self, a, b):
        super().__init__(None)
        self.a, self.b = a, b


@dataclasses.dataclass
class Late(Base):
    given: dataclasses.InitVar[Tensor]
    b: N = dataclasses.field(init=False)

    def __post_init__(self, given):
        self.b = given


@tl.checked
@dataclasses.dataclass
class InitOnly:
    a: N
    b: dataclasses.InitVar[N]


@dataclasses.dataclass(slots=True)
@tl.checked
class Below:
    a: N
    b: N


@tl.checked
@attrs.define
class Converted:
    a: N = attrs.field(converter=torch.atleast_1d)
    b: N


@attrs.define
class ConvertedChild(Converted):
    weight: float = 1.0


@tl.checked
@dataclasses.dataclass(frozen=True)
class Frozen:
    a: N
    b: N


@tl.checked
class Ordinary:
    a: N
    b: N

    def __init__(self, a, b):
        self.a, self.b = a, b


RECORDS = [Child, Grandchild, CheckedChild, FrozenChild, OwnInit, Late, InitOnly, Below]
RECORDS += [Converted, ConvertedChild, Frozen, Ordinary]


@pytest.mark.parametrize("cls", RECORDS)
def test_each_new_instance_is_checked(cls):
    made = cls(TWO, TWO)
    assert type(reloaded(made)) is type(copy.copy(made)) is cls
    assert next(iter(inspect.signature(cls).parameters)) == "a"
    for a, b in [(ONE, TWO), (ones(2, 2), TWO)]:
        with pytest.raises(GuardError, match=rf"{cls.__name__}\.a"):
            cls(a, b)


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("kind", ["new subclass", "InitVar", "frozen", "frozen subclass"])
def test_an_instance_made_inside_a_model(kind, capture):
    @dataclasses.dataclass
    class Fresh(Base):
        b: N

    cls = {"new subclass": Fresh, "InitVar": InitOnly, "frozen": Frozen, "frozen subclass": FrozenChild}[kind]

    def model(a, b):
        return cls(a, b).a + 1

    run, error = captured(capture, model, (ones(2), ones(2)))
    assert run(ones(3), ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(error):
        run(ones(3), ones(4))
    with pytest.raises(GuardError):
        model(ones(3), ones(4))


@pytest.mark.parametrize("capture", CAPTURES)
def test_an_init_var_given_by_keyword_inside_a_model(capture):
    run, error = captured(capture, lambda a, b: InitOnly(a, b=b).a + 1, (ones(2), ones(2)))
    assert run(ones(3), ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(error):
        run(ones(3), ones(4))


def test_a_subclass_keeps_its_hooks_and_its_locals():
    seen = []

    @tl.checked
    @dataclasses.dataclass
    class Registered(Generic[T]):
        item: T

        def __init_subclass__(cls, key, **options):
            super().__init_subclass__(**options)
            seen.append(key)

    Scalar = Annotated[Tensor, Spec("")]

    @dataclasses.dataclass
    class Special(Registered[N], key="special"):
        scale: "Scalar"

        def __new__(cls, *args):
            seen.append("new")
            return super().__new__(cls)

    Special(TWO, ones(()))
    assert seen == ["special", "new"]
    for arguments in [(ones(()), ones(())), (TWO, TWO)]:
        with pytest.raises(GuardError):
            Special(*arguments)


def test_a_class_variable():
    @tl.checked
    @dataclasses.dataclass
    class Scaled:
        scale: ClassVar[N] = TWO
        unset: ClassVar[N]
        a: N

    Scaled(TWO)
    with pytest.raises(GuardError):
        Scaled(ONE)


def test_the_methods_of_a_checked_class():
    @tl.checked
    class Model(nn.Module):
        def forward(self, x: N) -> N:
            return x + 1

        @staticmethod
        def helper(x: "N"): ...

        def plain(self, other: Base): ...

    Model().plain(None)
    for call in (Model(), symbolic_trace(Model()), Model.helper):
        call(TWO)
        with pytest.raises(GuardError):
            call(ones(2, 2))


class Unchecked(nn.Module):
    def forward(self, x: "N"):
        return x + 1


def test_inherited_and_overriding_methods_are_checked():
    @tl.checked
    class Heir(Unchecked): ...

    class Overrides(Heir):
        def forward(self, x: N):
            return x + 1

    class Mixin:
        def act(self, x: N):
            return x + 1

    class Mixed(Mixin, Overrides): ...

    class OfARecord(Base):
        def act(self, x: N):
            return x + 1

    for call in (Heir(), symbolic_trace(Heir()), Overrides(), Mixed(), Mixed().act, OfARecord(ONE).act):
        assert call(TWO).tolist() == [2, 2]
        with pytest.raises(GuardError):
            call(ones(2, 2))
    assert Unchecked()(ones(2, 2)).shape == (2, 2)


def test_a_base_from_another_package_is_checked_only_where_it_has_specs():
    class Library:
        __module__ = "library"

        def log(self, x: "Missing"): ...

        def act(self, x: "N"): ...

    @tl.checked
    class Model(Library): ...

    Model().log(TWO)
    with pytest.raises(GuardError):
        Model().act(ones(2, 2))


def test_a_checked_copy_of_an_inherited_method_hides_no_override():
    @tl.checked
    class Heir(Unchecked): ...

    class Sibling(Unchecked):
        def forward(self, x): ...

    with pytest.raises(SpecError, match="put @checked on Unchecked"):

        class Diamond(Heir, Sibling): ...


@pytest.mark.parametrize("cls", [TypedDict("Keyed", {"a": N}), NamedTuple("Pair", [("a", N)])])
def test_what_cannot_check_itself_is_refused(cls):
    with pytest.raises(SpecError, match="no constructor"):
        tl.checked(cls)


class Model(pydantic.BaseModel):
    model_config = TENSORS
    a: N
    b: N | None = None


@pydantic.dataclasses.dataclass(config=TENSORS)
class PydanticDataclass:
    a: N
    b: N


@tl.checked
class CheckedModel(pydantic.BaseModel):
    model_config = TENSORS
    a: N
    many: list[Annotated[Tensor, Spec("k")]] = []
    fixed: N = TWO


class CheckedModelChild(CheckedModel):
    b: N


@tl.checked
@pydantic.dataclasses.dataclass(config=TENSORS)
class CheckedPydanticDataclass:
    a: N
    b: N = TWO


@pytest.mark.parametrize("cls", [Model, PydanticDataclass, CheckedModelChild, CheckedPydanticDataclass])
def test_pydantic_fields_share_their_names(cls):
    adapter = pydantic.TypeAdapter(list[cls])
    for make in (cls, lambda **fields: adapter.validate_python([fields])[0]):
        assert make(a=TWO, b=TWO).b is TWO
        with pytest.raises(pydantic.ValidationError, match=r"a: expected \[n\]"):
            make(a=ones(2, 2), b=TWO)
        with pytest.raises(pydantic.ValidationError, match="n is 2, set by a"):
            make(a=TWO, b=ONE)


def test_checked_covers_what_pydantic_does_not_validate():
    for call in (
        lambda: CheckedModel(a=ONE),
        lambda: CheckedModelChild.model_validate({"a": ONE, "b": ONE}),
        lambda: CheckedModel(a=TWO, many=[ONE, TWO]),
        lambda: CheckedPydanticDataclass(ONE),
    ):
        with pytest.raises(pydantic.ValidationError, match="set by"):
            call()


def test_pydantic_assignments_calls_and_braces():
    class Watched(Model, validate_assignment=True):
        width: int = 3
        c: Annotated[Tensor, Spec("{self.width}")] | None = None

    @pydantic.validate_call(config=TENSORS)
    def act(x: N): ...

    @pydantic.validate_call(config=TENSORS)
    @tl.checked
    def count(x: N, steps: list[int]):
        return steps

    assert count(TWO, ["1"]) == [1]
    watched = Watched(a=TWO, b=TWO, c=ones(3))
    watched.a = watched.b = ONE
    for call in (
        lambda: setattr(watched, "b", TWO),
        lambda: Watched(a=TWO, width=2, c=ones(3)),
        lambda: act(ones(())),
    ):
        with pytest.raises(pydantic.ValidationError, match="expected"):
            call()


def test_schema_models_follow_the_same_annotations():
    class Holder(tl.SchemaModel, Generic[T], batch_size="n"):
        a: T

    @dataclasses.dataclass(slots=True, kw_only=True)
    class Slotted(Holder[Annotated[Tensor, Spec("n 3")]], coerce=True):
        b: Annotated[Tensor, Spec("n", dtype="f64")]

    class Positional(Holder[N]):
        b: N

        def __init__(self, a, b):
            super().__init__(a=a)
            self.b = b

    assert Slotted(a=ones(2, 3), b=TWO).b.dtype == torch.float64
    assert Positional(TWO, TWO).b is TWO
    for call in (lambda: Slotted(a=TWO, b=TWO), lambda: Positional(TWO, ONE)):
        with pytest.raises(GuardError):
            call()
    with pytest.raises(SpecError, match="InitVar"):
        type("Hidden", (tl.SchemaModel,), {"__annotations__": {"a": dataclasses.InitVar[N]}})
    assert tl.Schema.from_class(Converted) == tl.Schema.from_class(Child)
