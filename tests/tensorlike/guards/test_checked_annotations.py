"""Every way to write a Spec into an annotation is enforced, or else refused."""

import collections
import dataclasses
import enum
import sys
import types
import typing
from collections import abc
from typing import Annotated, Any, Generic, Literal, NewType, Protocol, TypeVar, Union

import attrs
import jaxtyping
import numpy as np
import pydantic
import pytest
import torch
from jaxtyping import Float
from torch import Tensor, nn, ones
from torch.fx import symbolic_trace
from typing_extensions import NotRequired, Required, TypeAliasType, TypedDict, TypeVarTuple, Unpack

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tensorlike._guards.checked import contract_of
from tests.support import reloaded
from tests.tensorlike.captures import CAPTURES, captured

N = Annotated[Tensor, Spec("n")]
Square = Annotated[Tensor, Spec("n n")]
ONE, TWO = ones(1), ones(2)
T = TypeVar("T")
Ts = TypeVarTuple("Ts")

Both = TypeAliasType("Both", tuple[T, T], type_params=(T,))
Row = TypeAliasType("Row", tuple[int, Unpack[Ts]], type_params=(Ts,))
Nest = TypeAliasType("Nest", Union[T, list["Nest[T]"]], type_params=(T,))  # noqa: UP007
Tree = Union[N, list["Tree"], dict[str, "Tree"]]  # noqa: UP007
QuotedNest = Union[T, list["QuotedNest[T]"]]  # noqa: UP007


class Mode(enum.Enum):
    MEAN = 1


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@dataclasses.dataclass
class BoxOfSquares(Box[Square]):
    pass


@dataclasses.dataclass
class Crate:
    item: N


@dataclasses.dataclass
class Link:
    value: N
    next: "Link | None" = None


@dataclasses.dataclass
class Phantom(Generic[T]):
    count: int


@attrs.define
class Attributes:
    item = attrs.field(type=N)


class Validated(pydantic.BaseModel, Generic[T], arbitrary_types_allowed=True):
    item: T


class HasItem(Protocol):
    item: N


class Keyed(TypedDict, Generic[T]):
    item: T


class Partly(Keyed[N], total=False):
    needed: "Required[N]"
    spare: N


class Postponed(TypedDict):
    spare: "NotRequired[N]"


class Rollout(list[N]):
    pass


def ring(*values):
    links = [Link(value) for value in values]
    for link, following in zip(links, [*links[1:], links[0]], strict=True):
        link.next = following
    return links[0]


# An annotation, what it accepts beside a first argument of shape [2], and what it rejects there.
ENFORCED = {
    "container or number": (list[N] | float, [[TWO], 0.5, 1, np.float32(1)], [[ONE], [1.0], TWO, None]),
    "Spec or list": (N | list[int], [TWO, [1], (1,)], [ONE, [ONE]]),
    "two lists": (list[N] | list[int], [[], [TWO], [1]], [[ONE], [TWO, 1]]),
    "list of any tensor": (list[N] | list[Tensor], [[ONE]], [ONE]),
    "Parameter": (N | nn.Parameter, [TWO, nn.Parameter(ONE)], [ONE]),
    "what a tensor also is": (N | abc.Sized | abc.Iterable[int], [TWO, "ab", iter([1])], [ONE]),
    "Literal, Enum": (N | Literal["sum"] | Mode, ["sum", Mode.MEAN], [ONE, [ONE]]),
    "Callable, Module": (N | abc.Callable[[], int] | nn.Module, [int, nn.ReLU()], [ONE]),
    "Any": (Union[dict[str, N], Any], [{"a": TWO}, 3, {"a": 3}], [{"a": ONE}]),  # noqa: UP007
    "record or number": (Crate | float, [Crate(TWO), 1.0], [Crate(ONE), Crate(None)]),
    "like records": (Crate | BoxOfSquares, [Crate(ONE), BoxOfSquares(ones(3, 3))], [BoxOfSquares(TWO)]),
    "subclass": (Box | BoxOfSquares, [Box(TWO), BoxOfSquares(ones(2, 2))], [BoxOfSquares(TWO)]),
    "Spec on a union": (Annotated[Tensor | float, Spec("n")], [TWO, 1.5], [ONE]),
    "rule on a union": (Annotated[Tensor | float, Spec(low=0)], [TWO], [-TWO, -1.5]),
    "ArrayLike": (Float[jaxtyping.ArrayLike, "*b"] | N, [np.ones(3), np.float32(1), 2.0], [np.ones(3, int)]),
    "alias": (TypeAliasType("Alias", N | None), [TWO, None], [ONE]),
    "Spec on an alias": (Annotated[TypeAliasType("Maybe", Tensor | None), Spec("n")], [TWO, None], [ONE]),
    "generic alias": (Both[Both[N]], [((TWO, TWO),) * 2], [((TWO, TWO), (TWO, ONE))]),
    "variadic alias": (Row[N, Square], [(1, TWO, ones(2, 2))], [(1, TWO, TWO), (1, TWO)]),
    "recursive alias": (Nest[N], [TWO, [[TWO], TWO]], [[[[ONE]]], [[1]]]),
    "quoted recursion": (Tree, [{"a": [TWO, {"b": TWO}]}], [{"a": [TWO, {"b": ONE}]}]),
    "NewType": (NewType("Rewards", N), [TWO], [ONE]),
    "bound": (TypeVar("Bound", bound="N"), [TWO], [ONE]),
    "constraints": (TypeVar("Either", N, Square), [TWO, ones(2, 2)], [ONE]),
    "jaxtyping as metadata": (Annotated[Tensor, Float[Tensor, "n"]], [TWO], [ONE]),
    "Final": (typing.Final[N], [TWO], [ONE]),
    "open tuple": (tuple[N, Unpack[Ts]], [(TWO,), (TWO, ONE, 3)], [(ONE, TWO), ()]),
    "middle": (tuple[int, Unpack[tuple[N, ...]], str], [(1, ""), (1, TWO, "")], [(1, TWO, ONE, ""), (1,)]),
    "deque": (collections.deque[N], [collections.deque([TWO])], [collections.deque([ONE])]),
    "set": (frozenset[N], [frozenset([TWO])], [frozenset([ONE])]),
    "Sequence": (abc.Sequence[N], [nn.ParameterList([TWO])], [nn.ParameterList([ONE]), "ab"]),
    "values": (abc.ValuesView[N], [{1: TWO}.values()], [{1: ONE}.values()]),
    "ChainMap": (typing.ChainMap[str, N], [collections.ChainMap({"a": TWO})], [{"a": ONE}]),
    "Iterable": (abc.Iterable[N], [[TWO], ones(5, 2)], [[TWO, ONE], ones(5, 1), 3]),
    "list subclass": (Rollout, [Rollout([TWO])], [Rollout([ONE])]),
    "generic record": (Box[N], [Box(TWO)], [Box(ONE)]),
    "generic base": (BoxOfSquares, [BoxOfSquares(ones(2, 2))], [BoxOfSquares(TWO)]),
    "recursive record": (Link, [Link(TWO, Link(ONE)), ring(TWO, ONE)], [ring(TWO, ONE, ones(()))]),
    "attrs": (Attributes, [Attributes(TWO)], [Attributes(ONE)]),
    "pydantic": (Validated[N], [Validated[N](item=TWO)], [Validated[N](item=ONE)]),
    "Protocol": (HasItem, [Crate(TWO)], [Crate(ONE)]),
    "TypedDict bases": (
        Partly,
        [{"item": TWO, "needed": TWO}],
        [{"item": ONE, "needed": TWO}, {"item": TWO}, {"item": TWO, "needed": TWO, "spare": ONE}],
    ),
    "quoted NotRequired": (Postponed, [{}], [{"spare": ONE}, {"spare": None}]),
}


def taking(annotation):
    @tl.checked
    def function(first: N, second: annotation):
        return first + 1

    return function


def saved(function):
    return reloaded(symbolic_trace(function))


@pytest.mark.parametrize("prepare", [lambda function: function, saved], ids=["eager", "saved"])
@pytest.mark.parametrize("name", ENFORCED)
def test_enforced(name, prepare):
    annotation, good, bad = ENFORCED[name]
    run = prepare(taking(annotation))
    for value in good:
        assert run(TWO, value).tolist() == [2, 2]
    for value in bad:
        with pytest.raises(GuardError, match="second"):
            run(TWO, value)
        with tl.set_level("off"):
            run(TWO, value)


@pytest.mark.parametrize(
    ("annotation", "build"),
    [
        (tuple[N, N] | float, lambda x: (x, x)),
        (list[N] | list[int], lambda x: [x]),
        (Crate | float, Crate),
        (Tree, lambda x: {"a": [x]}),
        (abc.Iterable[N], lambda x: [x]),
        (tuple[N, Unpack[Ts]], lambda x: (x, 1)),
    ],
)
@pytest.mark.parametrize("capture", CAPTURES)
def test_a_container_made_inside_a_model(annotation, build, capture):
    inner = taking(annotation)

    def model(first, x):
        return inner(first, build(x))

    run, error = captured(capture, model, (ones(2), ones(2)))
    assert run(ones(3), ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(error):
        run(ones(3), ones(4))


@pytest.mark.parametrize("name", ["two lists", "recursive alias", "middle", "like records", "Iterable"])
def test_the_passes_keep_or_refuse_what_they_cannot_judge(name):
    annotation, good, bad = ENFORCED[name]
    traced = symbolic_trace(taking(annotation))
    fx_passes.verify(traced)
    for kept in (fx_passes.optimize(traced), fx_passes.strip_guards(traced, kind="value")):
        kept(TWO, good[-1])
        with pytest.raises(GuardError):
            kept(TWO, bad[0])
    with pytest.raises(SpecError, match="cannot loop over a container"):
        fx_passes.lower_guards(traced, target="script")


def test_starred_parameters_may_be_unpacked():
    @tl.checked
    def function(*pair: Unpack[tuple[N, Square]], **named: Unpack[Postponed]):
        return len(pair)

    assert function(TWO, ones(2, 2)) == function(TWO, ones(2, 2), spare=TWO) == 2
    with pytest.raises(GuardError, match=r"pair\[1\]"):
        function(TWO, TWO)
    with pytest.raises(GuardError, match="spare"):
        function(TWO, ones(2, 2), spare=ONE)


def test_a_long_chain_needs_no_deep_stack():
    link = Link(ones(()))
    for _ in range(sys.getrecursionlimit()):
        link = Link(TWO, link)
    with pytest.raises(GuardError):
        taking(Link)(TWO, link)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
def test_the_type_statement():
    source = "type Tree[L] = L | list[Tree[L]]\n@tl.checked\ndef f[B: N](x: B, y: Tree[N], z: 'B'): return 1"
    module = {"tl": tl, "N": N, "__name__": "example"}
    exec(source, module)
    assert module["f"](TWO, [[TWO]], TWO) == 1
    for arguments in [(ONE, [[TWO]], TWO), (TWO, [[ONE]], TWO), (TWO, [], ONE)]:
        with pytest.raises(GuardError):
            module["f"](*arguments)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (abc.Callable[[N], int], "put @checked on the function that is passed"),
        (abc.Callable[..., list[Float[Tensor, "n"]]] | None, "not inside Callable"),
        (abc.Awaitable[N], "not inside Awaitable"),
        (torch.utils.data.DataLoader[Crate], "not inside DataLoader"),
        (type[N], "not inside type"),
        (TypedDict("Open", {}, extra_items=N), "not inside"),
        (Phantom[N], "not inside Phantom"),
        (dict[N, int], "not inside dict"),
        (Box[abc.Iterator[N]], "not inside a container or a record"),
        ((N, N), "not inside"),
        (Annotated[Tensor, [Spec("n")]], "not inside"),
        (Annotated[dict, tl.Schema({"x": "[n]"})], "no annotation"),
        (Annotated[set[Tensor], Spec("n")], "describes one tensor"),
        (Float, "needs an array type"),
        (jaxtyping.PyTree[int, "T"], "structure 'T'"),
        (list[jaxtyping.PyTree[Tensor, "T"]], "structure 'T'"),
        (QuotedNest[N], "TypeAliasType"),
    ],
)
def test_refused(annotation, cause):
    with pytest.raises(SpecError, match=cause):
        taking(annotation)


@pytest.mark.parametrize(
    "annotation",
    [abc.Callable[[Crate], int], type[Crate], jaxtyping.PyTree[int], Nest[int], Box, Literal["N"], Box[Any]],
)
def test_what_holds_no_spec_is_left_alone(annotation):
    assert taking(annotation)(TWO, ONE).tolist() == [2, 2]


GUARDED_IMPORTS = """
from __future__ import annotations
from typing import TYPE_CHECKING
import tensorlike as tl

if TYPE_CHECKING:
    from torch import Tensor
    from example_shapes import Row
    from example_never_loaded import Hidden

@tl.checked
def known(x: Row, y: Tensor): return 1

@tl.checked
def unknown(x: list[Hidden]): return 1
"""


def test_imports_that_only_type_checkers_see(tmp_path, monkeypatch):
    shapes = types.ModuleType("example_shapes")
    shapes.Row = N
    monkeypatch.setitem(sys.modules, "example_shapes", shapes)
    (file := tmp_path / "example.py").write_text(GUARDED_IMPORTS)
    module = {"__file__": str(file), "__name__": "example"}
    exec(GUARDED_IMPORTS, module)
    assert module["known"](TWO, ones(2, 2)) == 1
    with pytest.raises(GuardError):
        module["known"](ones(2, 2), TWO)
    with pytest.warns(UserWarning, match="Hidden"):
        assert module["unknown"]([3]) == 1
    with pytest.raises(SpecError, match="cannot resolve"):
        module["unknown"]([TWO])


def test_locals_that_only_another_local_names():
    Leaf = Annotated[Tensor, Spec("n")]

    @dataclasses.dataclass
    class Local:
        item: "Leaf"

    @tl.checked
    def function(x: "Local"): ...

    with pytest.raises(GuardError):
        function(Local(ones(())))


def test_a_contract_gives_the_class_of_each_record():
    @dataclasses.dataclass
    class Inner:
        x: N

    @dataclasses.dataclass
    class Twin:
        x: N

    @dataclasses.dataclass
    class Outer:
        x: N
        inner: Inner

    @tl.checked
    def function(outer: Outer, twin: Twin, protocol: HasItem): ...

    contract = contract_of(function)
    outer, twin, protocol = (pattern[1] for pattern in contract.patterns().values())
    assert contract.record_class("outer", outer) is Outer
    assert contract.record_class("outer", dict(outer[1:])["inner"][1]) is Inner
    assert contract.record_class("twin", twin) is Twin
    assert contract.record_class("protocol", protocol) is None
