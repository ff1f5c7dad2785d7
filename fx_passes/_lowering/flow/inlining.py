"""Writes the blocks of a module's branches and loops into its one graph, between markers."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import Argument, map_arg

from fx_passes._graph.blocks import Block, Control, control_of, nodes_in
from fx_passes._graph.guard_nodes import is_guard
from fx_passes._graph.guard_writing import add_require, add_unchanged
from fx_passes._live.module import FollowingModule
from fx_passes._live.nodes import current_values
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.lists import fold_lists
from fx_passes._lowering.flow.plainer_lists import from_tolist, simplify_lists
from fx_passes._lowering.flow.scope import Arm, DeadEndError, Entry, Finish, Scope, Step
from fx_passes._lowering.regions import is_entry, is_exit
from fx_passes._runtime.control_flow import holds
from fx_passes._runtime.route import route_of
from tensorlike._internal import Origin, Site

_MOST_FORKS = 5000


class Inliner:
    """With `pins_loops`, each loop is unrolled instead, and assumed to go as it did for the example.

    The tracer lets the sides of a branch share steps, and a side hands on None for what only the other needs.
    Where the sides give values of different `kind_of`, each gets its own copy of the steps that use them.
    """

    indexes_tensors = False  # whether it reads a tensor in the place of the result of `tolist`
    splits_results = False  # whether a side may take in all the steps up to the end of the block around it

    def __init__(self, module: FollowingModule, pins_loops: bool) -> None:
        self.module = module
        self.graph: Graph = Graph(owning_module=module)
        self.own: set[Node] = set()  # the nodes that stand for none of the model's
        self.pins_loops = pins_loops
        self.branches_on_state = False
        self._indices: list[int] = []  # of the pinned loops around the current node
        self._prefixes: dict[Graph, str] = {}  # of the paths in a block, if another graph has taken it in
        self._held: dict[int, str] = {}
        self._forks = 0
        self._at: Node = module.graph.output_node()

    def kind_of(self, value: Argument) -> Hashable:
        return None

    def inlined(self) -> Graph:
        nodes = self.module.graph.nodes
        scope, leaves = Scope(collections.ChainMap(), collections.ChainMap()), list[Node]()
        for node in nodes:
            if node.op == "placeholder":
                self.take_input(node, scope)
        result = self.mark(markers.variable)
        with contextlib.suppress(DeadEndError):
            wanted = (self.module.graph.output_node().args[0],)
            self.run(_steps(nodes), scope, wanted, lambda values: leaves.append(self.assign(result, values)))
        if leaves and leaves[0].next.op != "root":
            self.require_one_result(leaves)
            self.graph.output(self.read(result, 0, None))
        else:
            self.graph.output(markers.assigned(leaves[0])[0] if leaves else None)
            for node in (*leaves, result):
                self.graph.erase_node(node)
        if self.pins_loops:
            fold_lists(self.graph)
        if self.indexes_tensors:
            simplify_lists(self.graph)
        return self.graph

    def require_one_result(self, leaves: list[Node]) -> None:
        """Sees to it that the values of these assignments can all be the module's result."""

    # Single nodes

    def mark(self, function: Callable[..., object], *args: Argument) -> Node:
        node = self.graph.call_function(function, args)
        node.stack_trace = self._at.stack_trace or ""
        self.own.add(node)
        return node

    def assign(self, variable: Node, values: Iterable[Argument]) -> Node:
        return self.mark(markers.assign, variable, tuple(values))

    def read(self, variable: Node, position: int, kind: Hashable) -> Node:
        return self.mark(operator.getitem, variable, position)

    def value(self, argument: Argument, scope: Scope) -> Any:
        return map_arg(argument, scope.values.__getitem__)

    def take_input(self, node: Node, scope: Scope) -> None:
        scope.values[node] = self.graph.node_copy(node)

    def copy(self, node: Node, scope: Scope) -> Argument:
        """What stands for a node that is no branch and no loop."""
        args = self.value(node.args, scope)
        if (
            node.target is operator.getitem
            and isinstance(args[0], (tuple, dict))
            and type(args[1]) in (int, str)
        ):
            with contextlib.suppress(LookupError):  # which the graph then raises
                item: Argument = args[0][args[1]]
                return item
        if self.indexes_tensors and (picked := from_tolist(node, args, self.graph)) is not None:
            return picked
        if node.target is holds:
            return self._decided(node, args[0])
        return self.add(node, scope)

    def add(self, node: Node, scope: Scope) -> Node:
        new = self.graph.node_copy(node, lambda source: self.value(source, scope))
        if node.op in ("get_attr", "call_module") and node.graph is not self.module.graph:
            new.target = self._path_of(node)
        elif node.target is operator.pow and not isinstance(new.args[0], Node):
            new = self.graph.call_function(pow, new.args)  # FX would write `-2 ** n`
            self.graph.erase_node(new.prev)
        return new

    def _path_of(self, node: Node) -> str:
        """The name under which the module has what a block reads or calls."""
        path, block = self._prefixes[node.graph] + str(node.target), node.graph.owning_module
        is_own = node.target in vars(block)
        if not is_own and node.op == "get_attr":
            return path
        value = operator.attrgetter(str(node.target))(block)
        with contextlib.suppress(AttributeError):
            if operator.attrgetter(path)(self.module) is value:
                return path
        if id(value) not in self._held:
            name = self._held[id(value)] = self.module._hold_constant("of_block", value)
            if node.op == "call_module":
                self.module._shadow_submodule(name, vars(self.module).pop(name))
        return self._held[id(value)]

    def _decided(self, node: Node, watch: Node) -> bool:
        """A branch on the model's Python state takes the side of this moment, which a watch then guards."""
        self.branches_on_state = True
        if operator.attrgetter(str(watch.target))(self.module).broken() is not None:
            return False
        origin = Origin.at(Site.of_node(node) or Site(), message="lower the module again")
        add_unchanged(self.graph, watch, "the lowered graph holds only if {}", (), origin, True)
        return True

    # Sequences

    def run(self, steps: list[Step], scope: Scope, wanted: Argument, finish: Finish) -> None:
        """Writes the steps, and calls `finish` with the values of `wanted` at the end of each way through."""
        pending = collections.deque(steps)
        try:
            while pending:
                node, defines = pending.popleft()
                self._at = node if node.stack_trace else self._at
                if node.op == "output":
                    scope.values[defines] = self.value(node.args[0], scope)
                elif (control := control_of(node)) is None:
                    scope.values[node] = self.copy(node, scope)
                elif len(arms := self._arms_of(control, scope)) == 1:
                    pending.extendleft(reversed(arms[0].enter(scope)))
                elif not self._fork(node, arms, pending, scope, wanted, finish):
                    return
        except DeadEndError:
            entered = {step.node.args[0] for step in pending if is_entry(step.node)}
            for node, _ in pending:
                if is_exit(node) and node.args[0] not in entered:
                    self.add(node, scope)
            raise
        finish(self.value(wanted, scope))

    def enter(self, block: Block, inputs: Sequence[Argument], scope: Scope) -> list[Step]:
        """The steps of a block, without its output."""
        owner = str(block.source.target).rpartition(".")[0]
        self._prefixes[block.graph] = self._prefixes.get(block.source.graph, "") + owner + "." * bool(owner)
        scope.values.update(zip(block.inputs, inputs, strict=True))
        return _steps(block.graph.nodes)

    def _arms_of(self, control: Control, scope: Scope) -> list[Arm]:
        test = self.value(control.test, scope)
        operands: list[Argument] = [
            scope.values[each] if isinstance(each, Node) else each for each in control.operands
        ]
        if control.is_loop:
            write = self._pinned_loop if self.pins_loops else self.loop
            return write(Entry(control, test, self.value(control.carried, scope), operands), scope)

        def side(block: Block, inner: Scope) -> list[Step]:
            return [*self.enter(block, operands, inner), Step(block.graph.output_node(), control.node)]

        truth = scope.truth_of(test)
        if truth is None and self._indices:
            truth = tuple(self._indices) in route_of(control.blocks[0].module)
            self._assume(
                test if truth else self.mark(operator.not_, test), "takes the example's sides", scope
            )
        arms = [Arm(test, functools.partial(side, block)) for block in control.blocks]
        return arms if truth is None else [arms[not truth]]

    def _fork(
        self,
        node: Node,
        arms: list[Arm],
        pending: collections.deque[Step],
        scope: Scope,
        wanted: Argument,
        finish: Finish,
    ) -> bool:
        """Writes the arms with the pending steps that they need. False if they have also finished."""
        rest, cut, at_end = list(pending), 0, set(nodes_in(wanted))
        while True:
            while cut < len(rest) and _is_pick(rest[cut].node):
                cut += 1
            start, taken, later = self.mark(markers.variable), rest[:cut], rest[cut:]
            used = at_end.union(*(step.node.all_input_nodes for step in later))
            live = [each for each in (node, *(step.defines for step in taken)) if each in used]
            leaves: list[Node] = []
            self.write_arms(arms, taken, scope, live, _collecting(self.assign, start, leaves), node)
            columns = dict(zip(live, zip(*map(markers.assigned, leaves), strict=True), strict=True))
            differing = {each for each, column in columns.items() if not self._joins(each, column)}
            users = [at for at, step in enumerate(later) if differing.intersection(step.node.all_input_nodes)]
            is_split = self.splits_results and not differing.isdisjoint(at_end)
            if not (users or is_split):
                break
            self.erase_from(start)
            if is_split:
                pending.clear()
                self.write_arms(arms, rest, scope, wanted, finish, node)
                return False
            cut += users[-1] + 1
        passed = [each for each, column in columns.items() if not _is_one_value(column)]
        for position, leaf in enumerate(leaves):
            leaf.update_arg(1, tuple(columns[each][position] for each in passed))
        scope.values.update({each: column[0] for each, column in columns.items()})
        for position, each in enumerate(passed):
            scope.values[each] = self.read(start, position, self.kind_of(columns[each][0]))
        for _ in taken:
            pending.popleft()
        return True

    def _joins(self, node: Node, values: Sequence[Argument]) -> bool:
        is_tied = node.op == "get_attr" or node.target is current_values or is_guard(node)
        return not (is_tied or any(map(is_entry, node.users))) and len(set(map(self.kind_of, values))) == 1

    def write_arms(
        self, arms: list[Arm], steps: list[Step], scope: Scope, wanted: Argument, finish: Finish, node: Node
    ) -> None:
        """Each arm goes on with `steps`. `node` is the branch or the loop that they come from."""
        if len(arms) == 1:
            inner = scope.inner()
            self.run(arms[0].enter(inner) + steps, inner, wanted, finish)
            return
        self._at, self._forks = node, self._forks + 1
        if self._forks > _MOST_FORKS:
            raise NotLowerableError("its sides give values of too many combinations of types", node)
        start, alive = self.mark(markers.when, self.condition(arms[0].condition)), 0
        if (control := control_of(node)) is not None and not control.is_loop:
            routes = zip((True, False), (route_of(block.module) for block in control.blocks), strict=True)
            start.meta[markers.ROUTE] = {key: truth for truth, route in routes for key in route if key}
        for truth, part, closing in ((True, arms[:1], markers.otherwise), (False, arms[1:], markers.end)):
            inner = scope.inner()
            inner.learn(arms[0].condition, truth)
            with contextlib.suppress(DeadEndError):
                self.write_arms(part, steps, inner, wanted, finish, node)
                alive += 1
            self.mark(closing)
        if not alive:
            raise DeadEndError

    def condition(self, value: Argument) -> Argument:
        return value

    def erase_from(self, first: Node) -> None:
        while (last := next(iter(reversed(self.graph.nodes)))) is not first:
            self.graph.erase_node(last)
        self.graph.erase_node(first)

    # Loops

    def loop(self, entry: Entry, scope: Scope) -> list[Arm]:
        (body,), inner = entry.control.blocks, scope.inner()
        state: Node = self.mark(markers.variable)

        def assign(values: Sequence[Argument]) -> None:
            self.assign(state, (None if at - 1 in entry.unchanged else x for at, x in enumerate(values)))

        assign((True, *entry.carried))
        index = self.mark(markers.repeat, entry.rounds)
        index.meta[markers.ROUTE] = route_of(body.module)
        steps = self.enter(body, [index, *self.carried(state, entry), *entry.operands], inner)
        self.run(steps, inner, body.results, assign)
        self.mark(markers.end)
        return [Arm(None, functools.partial(entry.leave, self.carried(state, entry)))]

    def carried(self, state: Node, entry: Entry) -> tuple[Argument, ...]:
        values = enumerate(entry.carried)
        return tuple(x if at in entry.unchanged else self.read(state, at + 1, None) for at, x in values)

    def _pinned_loop(self, entry: Entry, scope: Scope) -> list[Arm]:
        (body,), count, results = entry.control.blocks, entry.rounds, [(True, *entry.carried)]
        rounds = route_of(body.module).get(tuple(self._indices), 0)
        words = f"has {rounds} rounds, as for the example"
        if count is not None:
            self._assume(self.mark(operator.ge, count, rounds), words, scope)
        for index in range(rounds):
            self._assume(results[-1][0], words, scope)
            self._indices.append(index)
            try:
                steps = self.enter(body, [index, *results[-1][1:], *entry.operands], scope)
                self.run(steps, scope, body.results, results.append)
            finally:
                self._indices.pop()
            self._at = entry.control.node
        if (truth := scope.truth_of(goes_on := results[-1][0])) is not False:
            is_last = count is not None and self.mark(operator.eq, count, rounds)
            stops = is_last if truth else self.mark(operator.or_, self.mark(operator.not_, goes_on), is_last)
            self._assume(stops, words, scope)
        return [Arm(None, functools.partial(entry.leave, results[-1][1:]))]

    def _assume(self, condition: Argument, words: str, scope: Scope) -> None:
        if not scope.truth_of(condition):
            origin = Origin.at(Site.of_node(self._at) or Site())
            template = f"the lowered graph holds only if the loop {words}"
            add_require(self.graph, condition, template, (), origin, assumed=True)
            scope.learn(condition, True)


def _steps(nodes: Iterable[Node]) -> list[Step]:
    """All but the inputs, the output and the reads of blocks."""
    nodes = list(nodes)
    sources = {block.source for control in filter(None, map(control_of, nodes)) for block in control.blocks}
    return [
        Step(node, node) for node in nodes if node.op not in ("placeholder", "output") and node not in sources
    ]


def _is_pick(node: Node) -> bool:
    return node.target is operator.getitem and any(map(control_of, node.all_input_nodes[:1]))


def _collecting(assign: Callable[[Node, Any], Node], variable: Node, leaves: list[Node]) -> Finish:
    return lambda values: leaves.append(assign(variable, values))


def _is_one_value(values: Sequence[Argument]) -> bool:
    """Whether all are the same constant, or the same node, which then stands before the branch."""
    return len(set(map(repr, values))) == 1 and (len(values) > 1 or not nodes_in(values))
