"""A typed view of each kind of guard node. Only this file and `guard_writing` know the raw arguments.

A view is named after the node's target, and its fields are the target's arguments in their order. A new kind
needs a class here and a place in `GuardNode`. A pass that knows no more of it keeps it in place or refuses.
"""

import dataclasses
import functools
import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from fx_passes._graph.nodes import expression_text, target_name
from fx_passes._live.state_nodes import watch_of
from tensorlike._internal import (
    DISTRIBUTION_SHAPES,
    TORCH_NAMES,
    KeyTree,
    NodeTarget,
    Origin,
    ParsedPattern,
    ParsedSpec,
    Pattern,
    Rules,
)

KINDS = ("type", "metadata", "value", "storage")


class Clause(NamedTuple):
    """One value of a `match`, and what it must meet: the text of a Spec, or the pattern of a container."""

    value: Argument
    pattern: Pattern
    origin: Origin


@dataclasses.dataclass(frozen=True)
class _View:
    """A subclass's header gives its kind, and `may_move` if it depends on nothing but its operands."""

    node: Node
    origin: Origin
    assumed: bool
    usual_kind: ClassVar[str]
    may_move: ClassVar[bool]

    def __init_subclass__(cls, kind: str = "metadata", may_move: bool = False) -> None:
        cls.usual_kind, cls.may_move = kind, may_move

    def kind(self, metadata: Collection[Node]) -> str:
        """One of `KINDS`. `metadata` holds the graph's `metadata_nodes`."""
        return self.usual_kind

    @property
    def is_unconditional(self) -> bool:
        """Whether it runs at every level, as assumptions and type guards do."""
        return self.assumed or self.usual_kind == "type"

    @property
    def survives_writes(self) -> bool:
        """Whether a metadata guard gives the same verdict after a write to elements or entries."""
        return self.may_move

    @property
    def reads_gradients(self) -> bool:
        """Whether its verdict depends on the gradient mode, or on what any write has attached."""
        return False

    @property
    def values(self) -> tuple[Argument, ...]:
        """What it guards."""
        return self.node.args[:1]

    @property
    def description(self) -> str:
        return f"{self.origin.label}: {self._detail()}" if self.origin.label else self._detail()

    def _detail(self) -> str:
        return target_name(self.node).replace("_", " ")


@dataclasses.dataclass(frozen=True)
class Match(_View, may_move=True):
    """Holds values against their clauses. Names start from `scope`, an earlier `match`, and from `sizes`."""

    clauses: tuple[Clause, ...]
    scope: Argument
    sizes: Mapping[str, Argument]

    def kind(self, metadata: Collection[Node]) -> str:
        return "metadata" if all(spec.rules is None for spec in self.specs) else "value"

    @property
    def specs(self) -> list[ParsedSpec]:
        return [spec for clause in self.clauses for spec in ParsedPattern(clause.pattern).specs()]

    @property
    def reads_gradients(self) -> bool:
        return any(spec.requires_grad is not None for spec in self.specs)

    @property
    def values(self) -> tuple[Argument, ...]:
        return tuple(clause.value for clause in self.clauses)

    @property
    def description(self) -> str:
        return ", ".join(f"{clause.origin.label}: {clause.pattern}" for clause in self.clauses)

    @property
    def names(self) -> set[str]:
        """The names of sizes that its clauses mention."""
        return {name for clause in self.clauses for name in ParsedPattern(clause.pattern).names()}

    @property
    def survives_writes(self) -> bool:
        return all(isinstance(clause.pattern, str) for clause in self.clauses)


@dataclasses.dataclass(frozen=True)
class MatchOptions(_View, may_move=True):
    """Holds a value against `Spec(**options)`, where some option is a node. `rank` is an option too."""

    value: Argument
    options: Mapping[str, Argument]

    def kind(self, metadata: Collection[Node]) -> str:
        return "metadata" if self._given().keys().isdisjoint(Rules._fields) else "value"

    def _given(self) -> dict[str, Argument]:
        return {name: option for name, option in self.options.items() if option is not False}

    def _detail(self) -> str:
        return " ".join(f"{name}={expression_text(option)}" for name, option in self._given().items())


@dataclasses.dataclass(frozen=True)
class Require(_View, may_move=True):
    """Raises `template.format(*shown)` unless `condition` is true; for a tensor, true everywhere."""

    condition: Argument
    template: str
    shown: tuple[Argument, ...]

    def kind(self, metadata: Collection[Node]) -> str:
        return "value" if isinstance(self.condition, Node) and self.condition not in metadata else "metadata"

    @property
    def survives_writes(self) -> bool:
        return False

    def _detail(self) -> str:
        return expression_text(self.condition)


@dataclasses.dataclass(frozen=True)
class HasType(_View, kind="type", may_move=True):
    """Requires a torch tensor, a tensor or None, or anything but None."""

    value: Argument
    expected: str

    @property
    def wants_tensor(self) -> bool:
        return self.expected != "not None"

    @property
    def admits_none(self) -> bool:
        return self.expected == "tensor?"

    def _detail(self) -> str:
        return self.expected


@dataclasses.dataclass(frozen=True)
class Broadcasts(_View, may_move=True):
    """Requires that the operation which follows expands no two of its operands whose ranks differ."""

    operands: tuple[Argument, ...]
    operation: str

    @property
    def values(self) -> tuple[Argument, ...]:
        return self.operands

    def _detail(self) -> str:
        names = ", ".join(expression_text(operand, depth=0) for operand in self.operands)
        return f"strict broadcasting in {self.operation}({names})"


@dataclasses.dataclass(frozen=True)
class DistributionShapes(_View, may_move=True):
    """Holds a batch and an event shape against two Specs. `shapes` is the pair, or a distribution's node."""

    shapes: Argument
    specs: tuple[str, str]
    sizes: tuple[Mapping[str, Argument], Mapping[str, Argument]]
    optional: bool

    @property
    def origins(self) -> list[Origin]:
        return [self.origin.named(f"{self.origin.label}.{name}") for name in DISTRIBUTION_SHAPES]

    def _detail(self) -> str:
        return "batch {} event {}".format(*self.specs)


@dataclasses.dataclass(frozen=True)
class Mutable(_View, kind="storage"):
    """Requires that nothing else can see a write to `value`."""

    value: Argument
    optional: bool


@dataclasses.dataclass(frozen=True)
class NoAlias(_View, kind="storage"):
    """Requires that two sides, each of labelled tensors or trees, share no storage."""

    left: Sequence[tuple[str, Argument]]
    right: Sequence[tuple[str, Argument]]
    optional: bool


@dataclasses.dataclass(frozen=True)
class SameStructure(_View):
    """Requires that two trees have the same containers and shapes."""

    first: Argument
    second: Argument
    second_label: str


@dataclasses.dataclass(frozen=True)
class AllFinite(_View, kind="value"):
    """Requires that every tensor of a tree is finite."""

    tree: Argument
    optional: bool


@dataclasses.dataclass(frozen=True)
class HasEntries(_View, kind="type"):
    """Requires the containers and keys of a schema in `tree`, which stands at `path` of the batch."""

    tree: Argument
    keys: KeyTree
    path: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Writable(_View, kind="storage"):
    """Requires that a plan's update reaches each of `targets` exactly once."""

    targets: Sequence[Argument]
    read_again: Sequence[Argument]
    paths: Sequence[Argument]


@dataclasses.dataclass(frozen=True)
class NoGradients(_View, kind="storage"):
    """Requires that autograd is off, or that none of the labelled inputs and submodules needs gradients."""

    labelled: Sequence[tuple[str, Argument]]


@dataclasses.dataclass(frozen=True)
class Premises(_View):
    """What proofs rest on: clauses about the module's tensors and, with a default dtype, no autocast."""

    anchor: Argument
    default_dtype: torch.dtype | None
    clauses: tuple[Clause, ...]

    @property
    def statements(self) -> list[str]:
        dtype = self.default_dtype
        precision = [] if dtype is None else ["no autocast", f"the default dtype is {TORCH_NAMES[dtype]}"]
        return precision + [f"{clause.origin.label} is {clause.pattern}" for clause in self.clauses]

    def _detail(self) -> str:
        return "that the proofs hold: " + ", ".join(self.statements)


@dataclasses.dataclass(frozen=True)
class Unchanged(_View):
    """Requires a watch's facts about the model's Python state, and that `inputs` compute as tensors do."""

    watch: Argument
    anchor: Argument
    words: str
    inputs: tuple[Argument, ...]

    def _detail(self) -> str:
        """The decisions that the trace took. How the model is put together is not listed."""
        watch = watch_of(self.node)
        return "unchanged" if watch is None else ", ".join(str(f) for f in watch.cases[0] if f.is_decision)


GuardNode: TypeAlias = (
    Match
    | MatchOptions
    | Require
    | HasType
    | Broadcasts
    | DistributionShapes
    | Mutable
    | NoAlias
    | SameStructure
    | AllFinite
    | HasEntries
    | Writable
    | NoGradients
    | Premises
    | Unchanged
)
VIEWS: dict[str, type[GuardNode]] = {
    re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower(): kind for kind in typing.get_args(GuardNode)
}
_signature: Callable[[Callable[..., object]], inspect.Signature] = functools.cache(inspect.signature)


def is_guard(node: Node) -> bool:
    return node.op == "call_function" and NodeTarget.of(node.target).is_guard


def view(node: Node) -> GuardNode | None:
    """The typed view of a guard node as it is now; None for any other node."""
    if isinstance(target := node.target, str) or not is_guard(node):
        return None
    bound = _signature(target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    fields, kind = bound.arguments, VIEWS[target_name(node)]
    if "clauses" in fields:
        pairs = zip(fields.pop("values" if kind is Match else "state"), fields["clauses"], strict=True)
        fields["clauses"] = tuple(Clause(value, first, Origin(*rest)) for value, (first, *rest) in pairs)
    if "sizes" in fields:
        fields["sizes"] = fields["sizes"] or {}
    origin = Origin.of(fields.pop("origin")) if "origin" in fields else fields["clauses"][0].origin
    return kind(node, origin, bool(fields.pop("assumed")), *fields.values())


def views_in(graph: Graph) -> dict[Node, GuardNode]:
    return {node: found for node in graph.nodes if (found := view(node)) is not None}
