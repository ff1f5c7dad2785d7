"""Picks a guard such as `assert_rank` in place of `check`, where it gives the very same verdicts."""

import ast
from collections.abc import Mapping
from typing import NamedTuple

from fx_passes._fix.kinds import SURE, ExprKind, FlowFacts
from fx_passes._fix.names import is_torch_dtype
from fx_passes._fix.syntax import items_of, rank_owner, shape_owner


class GuardCall(NamedTuple):
    guard: str
    arguments: list[ast.expr]
    keywords: Mapping[str, ast.expr] = {}
    gate: ast.expr | None = None  # the guard stands under `if gate:`
    target: str = ""  # its result is assigned to this name


def named_guard(test: ast.expr, facts: FlowFacts) -> GuardCall | None:
    """The guard for `test`. It rejects what only resembles a tensor, so the subject has to be sure."""
    match test:
        case ast.Compare(left, operators, others) if all(isinstance(each, ast.Eq) for each in operators):
            owners = [shape_owner(operand) for operand in (left, *others)]
            tensors = [owner for owner in owners if owner is not None and facts.kind(owner) in SURE]
            if len(tensors) == len(owners):
                return GuardCall("assert_same_shape", tensors)
            if len(others) == 1:
                return _one_of(left, others, facts) or _one_of(others[0], [left], facts)
        case ast.Compare(left, [ast.In()], [ast.Tuple(choices) | ast.List(choices) | ast.Set(choices)]):
            return _one_of(left, choices, facts) if choices else None
        case ast.Call(ast.Attribute(x, name), []) | ast.Attribute(ast.Attribute(x, "dtype"), name):
            if name == "is_floating_point" and facts.kind(x) is ExprKind.PROVED:
                return GuardCall("assert_dtype", [x, ast.Constant("floating")])
    return None


def _one_of(measure: ast.expr, choices: list[ast.expr], facts: FlowFacts) -> GuardCall | None:
    wanted = choices[0] if len(choices) == 1 else ast.Tuple(choices)
    if (tensor := rank_owner(measure)) is not None and facts.kind(tensor) in SURE:
        return GuardCall("assert_rank", [tensor, wanted]) if all(map(_is_count, choices)) else None
    if (tensor := shape_owner(measure)) is not None and facts.kind(tensor) in SURE:
        # To a guard, None means any size and a negative size is misuse; so no `self.width` here.
        is_plain = all(_is_count(size) or facts.kind(size) is ExprKind.SIZE for size in items_of(wanted))
        is_one_tuple = len(choices) == 1 and isinstance(wanted, ast.Tuple)
        return GuardCall("assert_shape", [tensor, wanted]) if is_plain and is_one_tuple else None
    # These two accept NumPy's float32 and its "cpu" as well, which the check was there to stop.
    match measure, wanted:
        case ast.Attribute(owner, "dtype"), _ if facts.kind(owner) is ExprKind.PROVED:
            if all(is_torch_dtype(facts.names.resolve(choice)) for choice in choices):
                return GuardCall("assert_dtype", [owner, wanted])
        case ast.Attribute(ast.Attribute(owner, "device"), "type"), ast.Constant("cpu" | "cuda" | "mps"):
            if facts.kind(owner) is ExprKind.PROVED:
                return GuardCall("assert_device", [owner, wanted])
    return None


def _is_count(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int
