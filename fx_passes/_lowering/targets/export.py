"""Lowering for `torch.export.export`, where a size or a condition may be symbolic."""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.guard_nodes import HasType, views_in
from fx_passes._graph.nodes import first_after_inputs, target_name
from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.exporters import mark_program
from fx_passes._lowering.flow.markers import Structure, assigned, has_markers, structures_in, when
from fx_passes._lowering.flow.outlining import Outlined, outline
from fx_passes._lowering.proxy import BITWISE, Condition, Number, Operand, Proxy
from fx_passes._lowering.regions import stretch_of_regions
from fx_passes._lowering.reloadable import close_regions
from fx_passes._lowering.targets.compiler import SCRIPTABLE, CompilerTarget
from fx_passes._lowering.targets.export_arithmetic import counted, decided, exact_floordiv, extreme, negation
from fx_passes._lowering.targets.export_flow.inlining import ExportInliner
from fx_passes._lowering.targets.export_flow.pieces import take_pieces_singly
from fx_passes._lowering.targets.export_flow.planning import Planner, respell_inside
from fx_passes._lowering.targets.export_flow.running import exported_branch, exported_loop
from fx_passes._lowering.targets.export_flow.tensors import assert_tensor, number_of
from fx_passes._lowering.targets.number_types import BOOL, FLOAT, function_of, is_math
from fx_passes._lowering.targets.saved import assembled
from fx_passes._lowering.targets.small_sizes import confirm_sizes
from fx_passes._lowering.torch_private import assert_requires_grad_in_program
from fx_passes._torch_private.execution import ASSERT_SCALAR, ASSERT_TENSOR
from tensorlike import SpecError
from tensorlike._internal import assert_metadata, stored_in


class ExportTarget(CompilerTarget):
    """Export runs the code once. What Python decides on that run is fixed in the program, and not checked."""

    name = "export"
    inliner = ExportInliner
    runners: tuple[Callable[..., object], ...] = (exported_branch, exported_loop)
    has_gradients = True
    _planner: Planner | None = None
    _last_pin: Node | None = None

    def refusal(self, node: Node) -> str | None:
        if node.target in (min, max) and len(node.args) == 1:
            return f"export cannot take the {target_name(node)} of a list; stack tensors instead"
        return super().refusal(node)

    def prepare(self) -> None:
        take_pieces_singly(self)
        if has_markers(self.graph):
            self._planner = Planner(self, self.has_gradients)
            for node, guard in views_in(self.graph).items():  # a branch on a rank is decided only once
                is_tensor = isinstance(guard, HasType) and guard.wants_tensor and not guard.admits_none
                for value in node.all_input_nodes if is_tensor else ():
                    with self.graph.inserting_after(node):
                        self.pin(self.proxy(value), rank=value.op == "placeholder")

    def _not(self, condition: Proxy) -> Proxy:
        return self.call(negation, condition)

    def truth(self, value: Operand) -> Proxy:
        return self.call(truth, value)

    def as_tensor(self, operand: Number) -> Proxy:
        return self.call(exported_tensor, operand)

    def dequantized(self, tensor: Proxy) -> Proxy:
        return self.call(dequantized, tensor)  # an idle `dequantize` would stop `run_decompositions`

    def same_sizes(self, first: Proxy, second: Proxy) -> Proxy:
        return self.call(same_sizes, first, second)  # comparing tuples would fix what is symbolic

    def require_equal(self, first: Proxy, second: Proxy, message: str, unless: Condition) -> None:
        self.require_all(first == second, message, unless)  # `equal` would wait for the device

    def pin(self, tensor: Proxy, rank: bool = False, dtype: bool = False, device: bool = False) -> None:
        """The calls for one guard share one statement."""
        last = self._last_pin
        if last is not None and last.args[0] is tensor.node:
            last.args = (tensor.node, *map(operator.or_, last.args[1:], (rank, dtype, device)))
        elif rank or dtype or device:
            self._last_pin = self.statement(assert_metadata, tensor, rank, dtype, device)

    def pass_marker(self, node: Node) -> None:
        super().pass_marker(node)
        self._last_pin = None

    def require_gradient(self, tensor: Proxy, requires_grad: bool, message: str, unless: Condition) -> None:
        """Export decides this on the example, so the program gets a second check for later calls."""
        super().require_gradient(tensor, requires_grad, message, unless)
        if requires_grad:
            self.statement(demand_gradient, tensor, message, unless)
        else:
            self.require_all(self.call(accepts_no_gradient, tensor), message)

    def _assert(self, verdict: Condition, message: str, is_tensor: bool) -> None:
        self.statement(ASSERT_TENSOR if is_tensor else ASSERT_SCALAR, verdict, message)

    def _respelt_arithmetic(self, node: Node) -> Operand:
        types, function = self.types, function_of(node)
        given = [types.of(argument) for argument in node.args]
        is_conversion = node.target in (int, float, operator.index) and len(given) == 1 and not node.kwargs
        if is_conversion and (not given[0] or node.target is operator.index):
            return self.call(number_of, target_name(node), *node.args)
        if function in (min, max) and len(given) > 1 and not (all(given) or node.kwargs):
            values = [self.operand(argument) for argument in node.args]
            return functools.reduce(functools.partial(self.call, extreme, function is max), values)
        if function is None or not types.is_arithmetic(node) or not all(given) or node.kwargs:
            return None
        operands = [self.operand(argument) for argument in node.args]
        if {*given, types.of(node)} == {BOOL}:
            flags = cast(list[Condition], operands)
            if function in (min, max):
                return self.all_of(*flags) if function is min else self.any_of(*flags)
            if function is operator.xor:
                return self.all_of(self.any_of(*flags), self.negated(self.all_of(*flags)))
            if function in (*BITWISE, operator.eq, operator.ne):
                return None
        as_int: Callable[[bool], int] = decided if is_math(function) else counted
        operands = [self.call(as_int, x) if given[index] == BOOL else x for index, x in enumerate(operands)]
        first, last = operands[0], operands[-1]
        if function in (int, float):  # which would fix the value
            return self.call(torch.sym_int if function is int else torch.sym_float, *operands)
        if function in (min, max):
            return functools.reduce(functools.partial(self.call, extreme, function is max), operands)
        if function is operator.xor:  # which export does not allow
            return self.call(operator.or_, *operands) - self.call(operator.and_, *operands)
        is_whole = isinstance(last, float) and last.is_integer()
        if function is operator.floordiv and given[1] == FLOAT and not is_whole:
            return self.call(exact_floordiv, *operands)
        if function is pow and isinstance(first, (int, float)) and first < 0:  # the code would read `-2 ** n`
            if given[1] == FLOAT:
                raise NotLowerableError("export cannot raise a negative number to a float; use tensors", node)
            return self.call(pow, -first, last) * (1 - 2 * self.call(operator.mod, last, 2))
        return self.call(function, *operands) if BOOL in given else None

    def _finish_assertions(self, module: GraphModule) -> None:
        confirm_sizes(self, self.types)

    def finish(self, module: GraphModule) -> None:
        self._finish_assertions(module)
        super().finish(module)
        self._assert_outside_regions()
        self._mark_program()
        for node in self.graph.find_nodes(op="call_function", target=ASSERT_TENSOR):
            node.target, node.args = assert_tensor, (node.args[0], str(node.args[1]).replace("\n  ", "; "))
        for structure in list(structures_in(self.graph)):
            for node in (structure.end.prev,) if structure.is_loop else (structure.start,):
                self._decide_by_truth(node)
            respell_inside(structure)
            outline(module, structure, _block, functools.partial(self._run_blocks, structure))
        close_regions(module)

    def _mark_program(self) -> None:
        find = functools.partial(self.graph.find_nodes, op="call_function")
        is_sure = self.bars_onnx(self.module) and (find(target=ASSERT_TENSOR) or has_markers(self.graph))
        verdicts = [] if is_sure else [node.args[0] for node in find(target=ASSERT_SCALAR)]
        if is_sure or verdicts:
            place = first_after_inputs(self.graph) if is_sure else self.graph.output_node()
            with self.graph.inserting_before(place):
                self.statement(mark_program, *verdicts)

    def _decide_by_truth(self, node: Node) -> None:
        """Makes a bool of the condition of a branch, or of whether a loop goes on."""
        values: tuple[Any, ...] = node.args if node.target is when else assigned(node)
        if isinstance(first := values[0], Node) and first.target is not truth:
            with self.graph.inserting_before(node):
                values = (self.truth(values[0]).node, *values[1:])
            node.update_arg(*((0, values[0]) if node.target is when else (1, values)))

    def _run_blocks(self, structure: Structure, parts: Outlined) -> Node:
        assert self._planner is not None
        plan = tuple(self._planner.plan(structure, parts.operands))
        first = (assigned(structure.start.prev),) if structure.is_loop else ()
        run = self.runners[structure.is_loop]
        blocks, operands = tuple(parts.blocks), tuple(parts.operands)
        call = self.call(run, *structure.start.args, *first, blocks, operands, structure.loops, plan).node
        call.stack_trace = structure.start.stack_trace or ""
        return call

    def _assert_outside_regions(self) -> None:
        """Export's own `no_grad` has no `finally`, so each assertion runs in the caller's gradient mode."""
        if not (stretch := stretch_of_regions(self.graph)):
            return
        first = first_after_inputs(self.graph) if has_markers(self.graph) else stretch[0]
        with self.graph.inserting_before(first):
            callers = self.call(torch.is_grad_enabled)
        for node in stretch:
            if node.target in (ASSERT_SCALAR, ASSERT_TENSOR, assert_metadata):
                with self.graph.inserting_before(node):
                    manager = self.call(torch.set_grad_enabled, callers).node
                    self.graph.call_method("__enter__", (manager,))
                with self.graph.inserting_after(node):
                    self.graph.call_method("__exit__", (manager, None, None, None))


def _block(graph: Graph) -> GraphModule:
    block = assembled("Block", {}, graph)
    close_regions(block)
    block.recompile()
    return block


@stored_in(SCRIPTABLE)
def truth(value: object) -> object:
    """`bool` would fix a symbolic value, and cannot read a tensor."""
    if isinstance(value, Tensor):
        return (value != 0).long().item() != 0  # torch 2.9 cannot save the `item` of a bool
    if isinstance(value, (bool, SymBool)):
        return value
    return value != 0 if isinstance(value, (int, float, SymInt, SymFloat)) else bool(value)


@stored_in(SCRIPTABLE)
def same_sizes(first: list[int], second: list[int]) -> bool:
    if len(first) != len(second) or len(first) == 0:
        return len(first) == len(second)
    return functools.reduce(operator.and_, [first[axis] == second[axis] for axis in range(len(first))])


@stored_in(SCRIPTABLE)
def accepts_no_gradient(tensor: Tensor) -> Tensor:
    """True. No ATen operator reads `requires_grad`, but autograd refuses it in the weight of this loss."""
    zero = tensor.unsqueeze(0)[:0].sum().abs().float().reshape(1)
    scores, target = zero.new_zeros([1, 1]), zero.new_zeros([1], dtype=torch.int64)
    return torch.nn.functional.nll_loss(scores, target, zero, reduction="sum") == 0


@stored_in(SCRIPTABLE)
def demand_gradient(tensor: Tensor, message: str, is_absent: bool) -> None:
    """Has an exported program ask on each call whether the tensor requires grad."""
    if is_fake_run() and torch.compiler.is_exporting() and not is_absent:
        if torch.compiler.is_dynamo_compiling():
            raise SpecError(f"strict=True would check this only on the example; use strict=False\n{message}")
        assert_requires_grad_in_program(tensor, message)


@stored_in("fx_passes._lowering.elements")
def dequantized(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


@stored_in("fx_passes._lowering.elements")
def exported_tensor(operand: Tensor | float) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    dtype = torch.float64 if isinstance(operand, (float, SymFloat)) else torch.int64
    return torch.full([], operand, dtype=dtype)
