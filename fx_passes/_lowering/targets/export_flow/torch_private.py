"""torch's operators for control flow, for functions that use tensors and layers from around them.

Outside dynamo the public `torch.cond` and `torch.while_loop` start dynamo on their functions, which takes
half a second a call and refuses layers such as `nn.LSTM`. The operators behind them take only flat tensors.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import SymBool, SymFloat, SymInt, Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree

from fx_passes._lowering.targets.export_flow.tensors import packed, unpacked

Function: TypeAlias = Callable[..., Any]
# torch leaves these untyped.
_WHILE_LOOP: Function = torch.while_loop
_CHECK: Function = torch._check
_SCALAR: Function = torch.scalar_tensor
_BOUNDS: weakref.WeakKeyDictionary[object, dict[object, object]] = weakref.WeakKeyDictionary()
_MOST_SPARE_ROWS = 64  # a looser bound is likely to be that of a dtype
tree_flatten: Function = pytree.tree_flatten
tree_unflatten: Function = pytree.tree_unflatten
_PLAIN: tuple[type[object], ...] = (
    type(None),
    type(...),
    int,
    float,
    str,
    slice,
    torch.dtype,
    torch.device,
    GraphModule,
)


def cond(condition: Any, if_true: Function, if_false: Function, operands: object, has_gradients: bool) -> Any:
    """Each side takes the operands, and gives a tree of new tensors."""
    if is_dynamo_compiling():
        return torch.cond(condition, lambda: if_true(operands), lambda: if_false(operands))
    lifted = _Lifted(operands, has_gradients)
    sides = [functools.partial(lifted.call, side, None) for side in (if_true, if_false)]
    return lifted.tree(torch.ops.higher_order.cond(condition, *sides, lifted.inputs))


def while_loop(goes_on: Function, body: Function, state: Any, operands: object, has_gradients: bool) -> Any:
    """Both functions take the operands and the state, which is a tree of tensors that the body gives anew."""
    state = _with_gradients(state, operands) if has_gradients else pytree.tree_map(Tensor.detach, state)
    if is_dynamo_compiling():
        return _WHILE_LOOP(lambda now: goes_on(operands, now), lambda now: (body(operands, now),), (state,))[
            0
        ]
    lifted: _Lifted = _Lifted(operands, has_gradients)
    carried: list[Tensor] = pytree.tree_leaves(state)
    lifted.outline = pytree.tree_structure(state)

    def test(*inputs: object) -> object:
        with lifted.lowered(inputs[len(carried) :]) as inner:
            return goes_on(inner, lifted.tree(inputs[: len(carried)]))

    step = functools.partial(lifted.call, body, len(carried))
    return lifted.tree(torch.ops.higher_order.while_loop(test, step, tuple(carried), lifted.inputs))


def floats_in(tree: object) -> list[Tensor]:
    """The tensors that can have gradients, those of layers too."""
    leaves = pytree.tree_leaves(tree)
    parameters = [each for leaf in leaves if isinstance(leaf, nn.Module) for each in leaf.parameters()]
    return [each for each in leaves + parameters if isinstance(each, Tensor) and each.is_floating_point()]


def _with_gradients(state: Any, operands: object) -> Any:
    """The same values, of which each float requires a gradient if any operand does.

    The gradients of `while_loop` are wrong if a value starts to require one only in a later round.
    """
    zero: Any = sum([each.unsqueeze(0).narrow(0, 0, 0).sum().cpu() for each in floats_in((state, operands))])
    return pytree.tree_map(
        lambda each: each - zero.to(each.dtype) if each.is_floating_point() else each, state
    )


def assume(*conditions: object) -> None:
    """Tells export what holds of a number that it knows nothing of."""
    for condition in conditions:
        _CHECK(condition)


def unknown(size: Any) -> Any:
    """The same size as a new symbol, on which export can fix nothing."""
    if isinstance(size, SymInt):
        assume((size := _SCALAR(size, dtype=torch.int64).item()) >= 0)
    return size


def note_bound(size: Any, most: object) -> None:
    """Tells `Trial.bound` what export's own ranges cannot hold."""
    if isinstance(size, SymInt):
        _BOUNDS.setdefault(size.node.shape_env, {})[size.node.expr] = most


class Trial:
    """Makes the sizes that a trial has shown fit for the graph. `operands` hold what existed before it."""

    def __init__(self, operands: object) -> None:
        mode: Any = torch._guards.detect_fake_mode()
        self._sizes: Any = mode.shape_env
        leaves = pytree.tree_leaves(operands)
        sizes = [
            size
            for leaf in leaves
            for size in (
                leaf.shape if isinstance(leaf, Tensor) else leaf if isinstance(leaf, torch.Size) else [leaf]
            )
        ]
        self._known: list[Any] = [size for size in sizes if isinstance(size, SymInt)]

    def size(self, size: Any) -> Any:
        """None if it may differ from round to round."""
        from torch.utils._sympy.interp import sympy_interp  # which loads sympy
        from torch.utils._sympy.reference import PythonReferenceAnalysis

        if not isinstance(size, SymInt) or (wanted := size.node.expr).is_number:
            return int(size)
        known = {each.node.expr: each for each in self._known}
        if wanted in known:
            return known[wanted]
        return (
            sympy_interp(PythonReferenceAnalysis, known, wanted)
            if wanted.free_symbols <= known.keys()
            else None
        )

    def bound(self, size: Any) -> Any:
        """A size that it exceeds in no round, if one is known."""
        if (same := self.size(size)) is not None:
            return same
        if (stated := _BOUNDS.get(self._sizes, {}).get(size.node.expr)) is not None:
            return self.size(stated)
        most = self._sizes.bound_sympy(size.node.expr).upper
        return int(most) if most < _MOST_SPARE_ROWS else None


def is_on_trial() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is None


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """Operations run on export's fake tensors, and leave nothing in its graph."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing  # which loads sympy

    mode: Any = torch._guards.detect_fake_mode()
    with disable_proxy_modes_tracing(), mode.shape_env.ignore_fresh_unbacked_symbols():
        yield


class _Lifted:
    """The tensors and symbolic numbers among some operands and in their layers, as inputs of an operator."""

    def __init__(self, operands: object, has_gradients: bool) -> None:
        self.outline: pytree.TreeSpec | None = None  # of the results
        self._leaves: list[Any] = pytree.tree_leaves(operands)
        self._operands: pytree.TreeSpec = pytree.tree_structure(operands)
        self._given: dict[int, object] = {}
        self._storages: set[object] = set()
        for leaf in self._leaves:
            self._lift(leaf)
        self.inputs: tuple[object, ...] = tuple(
            each.detach() if isinstance(each, Tensor) and not has_gradients else each
            for each in self._given.values()
        )

    def _lift(self, leaf: object) -> None:
        if id(leaf) in self._given or isinstance(leaf, _PLAIN):
            return
        if isinstance(leaf, Tensor):  # no two inputs may share memory
            is_shared = leaf.untyped_storage() in self._storages
            self._storages.add(leaf.untyped_storage())
            self._given[id(leaf)] = leaf.clone() if is_shared else leaf
        elif isinstance(leaf, (SymInt, SymBool, SymFloat)):
            self._given[id(leaf)] = leaf if isinstance(leaf, SymInt) else next(iter(packed(leaf).values()))
        elif isinstance(leaf, torch.Size):
            self._given[id(leaf)] = torch.zeros([]).expand(leaf)
        elif isinstance(leaf, nn.Module):
            if any(isinstance(value, Tensor) for layer in leaf.modules() for value in vars(layer).values()):
                raise TypeError(f"its {type(leaf).__name__} holds a tensor that is no parameter or buffer")
            for tensor in _tensors_of(leaf).values():
                self._lift(tensor)
        else:
            raise TypeError(f"it uses a {type(leaf).__name__}")

    @contextlib.contextmanager
    def lowered(self, inputs: tuple[Any, ...]) -> Iterator[object]:
        """The operands, with the operator's own inputs in the place of those that it was given."""
        inner: dict[int, Any] = dict(zip(self._given, inputs, strict=True))
        layers = {leaf: _tensors_of(leaf) for leaf in self._leaves if isinstance(leaf, nn.Module)}

        def restored(leaf: object) -> object:
            if isinstance(leaf, (SymBool, SymFloat)):
                return unpacked({"bool" if isinstance(leaf, SymBool) else "float": inner[id(leaf)]})
            return inner[id(leaf)].shape if isinstance(leaf, torch.Size) else inner.get(id(leaf), leaf)

        with contextlib.ExitStack() as stack:
            for layer, tensors in layers.items():
                stack.enter_context(
                    _reparametrize_module(layer, {n: inner[id(t)] for n, t in tensors.items()})
                )
            yield pytree.tree_unflatten(map(restored, self._leaves), self._operands)

    def call(self, function: Function, carried: int | None, *inputs: object) -> tuple[object, ...]:
        versions = [each._version for each in inputs if isinstance(each, Tensor)]
        with self.lowered(inputs[carried:]) as operands:
            state = () if carried is None else (self.tree(inputs[:carried]),)
            results, outline = pytree.tree_flatten(function(operands, *state))
        if versions != [each._version for each in inputs if isinstance(each, Tensor)]:
            raise TypeError("a layer in it changes a tensor in place")
        if self.outline not in (None, outline):
            raise TypeError("it hands on values of different types")
        self.outline = outline
        return tuple(results)

    def tree(self, leaves: tuple[object, ...]) -> Any:
        assert self.outline is not None
        return pytree.tree_unflatten(leaves, self.outline)


def _tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    named = (layer.named_parameters(remove_duplicate=False), layer.named_buffers(remove_duplicate=False))
    return dict(itertools.chain(*named))
