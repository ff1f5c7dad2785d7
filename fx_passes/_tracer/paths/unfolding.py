"""Turns a tree of paths into steps with branches and loops."""

import operator

from fx_passes._runtime.control_flow import holds, loop, meets
from fx_passes._tracer.paths.blocks import Block, Replacements, free_in, item_of, output_like, step_like
from fx_passes._tracer.paths.sharing import Sharing
from fx_passes._tracer.paths.tree import Fork, Path, Tree, tested_by
from fx_passes._tracer.values.assumptions import ADD_TO_ALSO
from fx_passes._tracer.values.steps import (
    CLOSE,
    END,
    OPEN,
    ROUND,
    WATCH,
    Role,
    Step,
    substituted,
    without_unused,
)
from tensorlike._internal import Origin, _nodes


def steps_of(tree: Tree) -> list[Step]:
    return _steps_of(tree, tree.root, Replacements())


def _steps_of(tree: Tree, path: Path, outer: Replacements) -> list[Step]:
    """The last one is an output, which for a scope gives a tuple."""
    table, steps = Replacements(outer), list[Step]()
    results: object = None
    for step in path.steps:
        source = step.receiver
        if step.target is operator.getitem and source is not None and source.op in (ROUND, END):
            table[step] = operator.getitem(*substituted(step.args, table))
        elif step.op == OPEN and step.args:
            steps += _loop(tree, step, table)
            results = table[step]
        elif step.op == OPEN:
            *inner, output = _steps_of(tree, tree.bodies[step], table)
            steps, results = steps + inner, output.args[0]
        elif step.op == END:
            table[step] = results
        elif step.op == CLOSE:
            steps.append(output_like(step, substituted(step.args, table)))
        elif step.op != ROUND:
            steps.append(table.copy_of(step))
    return steps if path.fork is None else steps + _branches(tree, path.fork, table)


def _branches(tree: Tree, fork: Fork, table: Replacements) -> list[Step]:
    sides = [without_unused(_steps_of(tree, side, table)) for side in (fork.passing, fork.failing)]
    guard = fork.guard.using(table)
    if guard.target is _nodes.require and (condition := guard.receiver) is not None:
        if condition.target is operator.not_ and (opposite := condition.receiver) is not None:
            condition, sides = opposite, sides[::-1]
        return Sharing(guard, condition, sides).steps
    if guard.op == WATCH:
        test = Step(WATCH, holds, guard.args, guard.kwargs, Role.OPERATION, guard.site)
    else:
        target = bool if guard.target is _nodes.require else meets
        test = step_like(guard, "call_function", target, *tested_by(guard) or ())
    return [test, *Sharing(guard, test, sides).steps]


def _loop(tree: Tree, start: Step, table: Replacements) -> list[Step]:
    """The step of a loop and those of its results, which the table then has for `start`."""
    count, carried, words = substituted(start.args, table)
    own = [step_like(start, "placeholder", word, role=Role.OPERATION) for word in ("index", *words)]
    if start in tree.bodies:
        body = tree.bodies[start]
        inner = without_unused(_steps_of(tree, body, Replacements({**table, body.steps[0]: tuple(own)})))
    else:
        origin = Origin.at(start.site, message=ADD_TO_ALSO).stored()
        arguments = (False, "no example has entered this loop", (), origin)
        refusal = Step("call_function", _nodes.require, arguments, {"assumed": True}, Role.GUARD, start.site)
        inner = [refusal, output_like(start, (False, *own[1:]))]
    operands = free_in([*own, *inner])
    block = Block("body", own, inner, operands)
    step = step_like(start, "call_function", loop, count, block, carried, tuple(operands), role=Role.GUARD)
    table[start] = results = tuple(item_of(step, position) for position in range(len(carried)))
    return [step, *results]
