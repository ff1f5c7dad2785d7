"""Writes out branches and loops in the form that `cond` and `while_loop` take best."""

import functools
import operator
from collections.abc import Hashable

from torch.fx import Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import Block, Control, control_of
from fx_passes._graph.calls import torch_call
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.inlining import Inliner
from fx_passes._lowering.flow.scope import Arm, Entry, Scope
from fx_passes._runtime.route import route_of


class ExportInliner(Inliner):
    """Only export learns the types of values, but where a side gives None or a number, the other must too."""

    indexes_tensors = True

    def kind_of(self, value: Argument) -> Hashable:
        return type(value).__name__ if value is None or type(value) in (int, float) else ""

    def loop(self, entry: Entry, scope: Scope) -> list[Arm]:
        """The tracer makes a branch of the test of a `while`. Here it becomes the loop's own test again."""
        body: Block = entry.control.blocks[0]
        found = _test_of_while(body, len(entry.carried)) if entry.rounds is None else None
        if found is None or not isinstance(tested := found.test, Node):
            return super().loop(entry, scope)
        test: Control = found
        condition: Node = tested
        state: Node = self.mark(markers.variable)

        def assign_tested(index: Argument, carried: tuple[Argument, ...]) -> None:
            steps = self.enter(body, [index, *carried, *entry.operands], inner := scope.inner())
            ahead = [step for step in steps if step.node < test.node]
            self.run(ahead, inner, condition, lambda goes_on: self.assign(state, (goes_on, *carried)))

        inner = scope.inner()
        assign_tested(0, entry.carried)
        index = self.mark(markers.repeat, None)
        index.meta[markers.ROUTE] = {key: tests - 1 for key, tests in route_of(body.module).items()}
        steps = self.enter(body, [index, *self.carried(state, entry), *entry.operands], inner)
        inner.values[condition], following = True, self.mark(operator.add, index, 1)
        rest = [step for step in steps if step.node >= test.node]
        self.run(rest, inner, body.results[1:], functools.partial(assign_tested, following))
        self.mark(markers.end)
        return [Arm(None, functools.partial(entry.leave, self.carried(state, entry)))]


def _test_of_while(body: Block, count: int) -> Control | None:
    """The branch that ends a body, if its test has no effect, and its second side only stops."""
    controls = list(filter(None, map(control_of, body.graph.nodes)))
    if len(controls) != 1 or (test := controls[0]).is_loop:
        return None
    goes_on, stops = test.blocks
    operands: dict[Argument, Argument] = dict(zip(stops.inputs, test.operands, strict=True))
    handed = [operands.get(each) if isinstance(each, Node) else each for each in stops.results]
    ahead = [node for node in body.graph.nodes if node < test.node and node.op.startswith("call_")]
    only_stops = len(stops.graph.nodes) == len(operands) + 1 and handed == [
        False,
        *body.inputs[1 : count + 1],
    ]
    after = [node for node in body.graph.nodes if node > test.node and node.op != "output"]
    ends_body = list(body.results) == sorted(test.picks, key=test.picks.__getitem__) == after
    is_apart = all(each in body.inputs for each in test.operands) and all(map(_only_computes, ahead))
    return test if only_stops and ends_body and is_apart and goes_on.results[0] is True else None


def _only_computes(node: Node) -> bool:
    if node.op == "call_module" or (owner := node.graph.owning_module) is None:
        return False
    call = torch_call(node, owner)
    return effect_of(node, call) is Effect.NONE and not (call and call.traits.may_draw)
