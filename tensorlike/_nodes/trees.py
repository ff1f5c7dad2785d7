"""The node targets of the guards on whole trees. Their names and arguments are a stored format.

A graph calls them where a Proxy stands for a whole tree. Otherwise each tensor gets an ordinary guard.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.collector import uncollected
from tensorlike._base.errors import GuardError
from tensorlike._base.level import METADATA, VALUES, is_enforced, slow_path_reasons
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.recording import is_tracing, recorder_for
from tensorlike._base.stored import stored_in
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._base.types import Size
from tensorlike._match.fast import FastCheck, generate
from tensorlike._nodes.targets import match
from tensorlike._spec.spec import parsed_spec
from tensorlike._trees.layout import layout_of, tensors_of
from tensorlike._trees.walks import dotted, leaves, require_tree


def _is_switched_off(level: int, assumed: bool) -> bool:
    return not is_enforced(assumed, level) and not is_tracing()


@stored_in("tensorlike._tree_guards")
@NodeTarget("metadata")
@uncollected
def same_structure(
    first: object, second: object, other: str, origin: StoredOrigin, assumed: bool = False
) -> None:
    if isinstance(first, Proxy) and isinstance(second, Proxy):
        recorded(same_structure, (first, second, other), origin, assumed)
        return
    if _is_switched_off(METADATA, assumed):
        return
    where = Origin.of(origin)
    known, name = (second, other) if isinstance(first, Proxy) else (first, where.label)
    require_tree(known, name)
    layout, paths = layout_of(known, ties=False)
    try:
        left = tensors_of(first, layout, len(paths), where.label)
        right = tensors_of(second, layout, len(paths), other)
    except GuardError as difference:
        raise where.named("").failure(difference.args[0], assumed) from None
    for a, b, path in zip(left, right, paths, strict=True):
        if is_dynamo_compiling() or recorder_for(a, b) is not None or _may_differ(a.shape, b.shape):
            labels = (dotted(path, where.label), dotted(path, other))
            match((a, b), tuple([("[*shape]", label, *where[1:]) for label in labels]), assumed=assumed)


def _may_differ(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Symbolic sizes are left to the matcher, which keeps the comparison in a captured graph."""
    return not all([type(size) is int for size in [*a, *b]]) or tuple(a) != tuple(b)


@stored_in("tensorlike._tree_guards")
@NodeTarget("value")
@uncollected
def all_finite(tree: object, optional: bool, origin: StoredOrigin, assumed: bool = False) -> None:
    if isinstance(tree, Proxy):
        recorded(all_finite, (tree, optional), origin, assumed)
        return
    if _is_switched_off(VALUES, assumed) or (tree is None and optional):
        return
    where = Origin.of(origin)
    if tree is None:
        raise where.failure("expected a tree of tensors, got None", assumed)
    require_tree(tree, where.label)
    for path, tensor in leaves(tree):
        if isinstance(tensor, Tensor) and (tensor.layout != torch.strided or tensor.is_nested):
            # An Embedding's sparse gradient is not coalesced.
            stored = tensor.detach().coalesce() if tensor.is_sparse else tensor
            path, tensor = (*path, "values()"), stored.values()
        if is_dynamo_compiling() or slow_path_reasons or not _is_finite(tensor):
            match((tensor,), (("[...] finite", dotted(path, where.label), *where[1:]),), assumed=assumed)


_is_finite: Callable[[object], object] = generate(
    ("x",), [FastCheck("x", parsed_spec("[...] finite"))], assumed=True
)
