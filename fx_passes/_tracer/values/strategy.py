"""How the runs of one trace treat the model. Earlier runs set this for later ones."""

import dataclasses
import enum
from types import CodeType, FunctionType
from typing import NoReturn

from fx_passes._live.places import Place, Steps
from fx_passes._sandbox.state.entries import Change
from tensorlike._internal import Site

# Where a loop or a branch keeps a value: a variable, a place of the model, or a label, a `how` and a key.
SlotName = str | Place | tuple[str, str, object]
ScopeKey = tuple[str, int, int, str]  # the file, the line and the column of a construct, and its kind


class RestartError(BaseException):
    """The strategy has changed, so the runs so far are void. A model's `except Exception` lets this pass."""


class Looseness(enum.Enum):
    """What may differ in a slot's value between paths and rounds."""

    TENSORS = enum.auto()
    NUMBERS = enum.auto()  # and tensors
    LENGTH = enum.auto()  # of a list or a tuple, and so its items
    ALL = enum.auto()


@dataclasses.dataclass(eq=False)
class ScopePlan:
    """What the runs have learnt about one loop, or one statement after which paths join."""

    problem: str | None = None  # why it is recorded as if it were none
    counts_rounds: bool = False  # whether even a constant range is a loop, since a `break` may end it
    skips_rounds: bool = True  # whether the rounds in the middle may run unrecorded
    last_rounds: set[int] = dataclasses.field(default_factory=set)  # in which a `break` has ended it
    slots: list[SlotName] = dataclasses.field(default_factory=list)  # that it changes, besides variables
    items: list[SlotName] = dataclasses.field(default_factory=list)  # the slots that are items of a list
    lists: list[str] = dataclasses.field(default_factory=list)  # the labels of the lists that it changes
    looseness: dict[SlotName, Looseness] = dataclasses.field(default_factory=dict)
    layouts: dict[SlotName, object] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Strategy:
    uses_real_bools: bool = False  # and real numbers of its state: the model can tell stand-ins from them
    compares_identity: bool = False  # the model has a line such as `y is x`
    keeps_identity: bool = False  # it must see which results are one object
    mode_changes_state: bool = False  # its `train()` does more than set flags
    stores_last: bool = False  # its paths assign to one place at different moments
    holds_lists_whole: bool = False  # or else a list that keeps its length has a slot for each item
    forced_runs: int = 0
    # What a plain run changes, by the id of the holder and the key.
    assigned: dict[tuple[int, object], Change] = dataclasses.field(default_factory=dict)
    # By id, the hooks that keep what they see. The graph calls them, since tracing through would lose that.
    stateful_hooks: dict[int, object] = dataclasses.field(default_factory=dict)
    twins: dict[int, object] = dataclasses.field(default_factory=dict)  # the patches of all runs, by id
    # What a search of the whole heap has found, for the code of a closure and for others.
    closures: dict[CodeType, list[FunctionType]] = dataclasses.field(default_factory=dict)
    scopes: dict[ScopeKey, ScopePlan] = dataclasses.field(default_factory=dict)
    # The containers and arrays of the model that the graph itself reads and changes.
    held: set[tuple[str, Steps]] = dataclasses.field(default_factory=set)
    written: set[tuple[str, Steps]] = dataclasses.field(default_factory=set)  # tensors, by a plain run
    free_inputs: set[str] = dataclasses.field(
        default_factory=set
    )  # flags of either value, lists of any length
    # How each test of a value has first come out, and the lines of those that have come out both ways.
    outcomes: dict[tuple[CodeType, int], bool] = dataclasses.field(default_factory=dict)
    two_sided: set[tuple[str, int]] = dataclasses.field(default_factory=set)

    @property
    def expects_paths(self) -> bool:
        """Whether there is a sign that a flat graph will not do."""
        has_scope = any(plan.problem is None for plan in self.scopes.values())
        return has_scope or bool(self.held or self.free_inputs)

    def hold_lists_whole(self) -> NoReturn:
        self.holds_lists_whole = True
        for plan in self.scopes.values():
            plan.slots, plan.items = [name for name in plan.slots if name not in plan.items], []
        raise RestartError

    def forget_scopes(self) -> None:
        """Keeps only the reasons why constructs are none."""
        self.scopes = {key: plan for key, plan in self.scopes.items() if plan.problem is not None}

    def problem_at(self, site: Site) -> str | None:
        """Why a loop on this line is recorded as if it were none."""
        plans = (plan for key, plan in self.scopes.items() if key[:2] == site[:2] and key[3] == "for")
        return next((plan.problem for plan in plans if plan.problem is not None), None)

    def is_stateful_hook(self, code: object) -> bool:
        return any(getattr(hook, "__code__", None) == code for hook in self.stateful_hooks.values())
