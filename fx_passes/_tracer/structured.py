"""Makes the graph of one mode with its branches and loops, and holds it against every call that was tried."""

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch.fx.proxy import TraceError

from fx_passes._runtime.control_flow import loop
from fx_passes._runtime.entry_point import STARS
from fx_passes._runtime.route import noting_route
from fx_passes._runtime.traced_module import TracedModule, Variant
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.code.diagnostics import refusal
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.observation import difference_from
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.building import graph_of
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.exploring import Explorer, ParadoxError
from fx_passes._tracer.rewriting.constructs import definitions_at
from fx_passes._tracer.rewriting.liveness import named_in
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.values import steps
from fx_passes._tracer.values.strategy import RestartError, Strategy
from tensorlike._internal import Site

_MOST_GUESSES = 16


class Structured(NamedTuple):
    variant: Variant
    module: TracedModule  # that has only this graph
    is_needed: bool  # or else a flat graph does the same
    pins: dict[Site, str]
    unexplored: dict[Site, str]


def free_inputs(info: ModelInfo, examples: Sequence[Example], explores_all: bool) -> set[str]:
    """The flags that may have either value, and the sequences that may have any length."""
    free = set()
    for name in [name for name, each in examples[0].signature.parameters.items() if each.kind not in STARS]:
        values = [example.values[name] for example in examples]
        flags = {value for value in values if type(value) is bool}
        lengths = {len(value) for value in values if type(value) is list or type(value) is tuple}
        is_list = any(type(value) is list for value in values)
        if (
            len(flags) + explores_all * bool(flags) > 1
            or len(lengths) > 1
            or (is_list and _loops_over(info, name))
        ):
            free.add(name)
    return free


def _loops_over(info: ModelInfo, name: str) -> bool:
    functions = definitions_at(info.site.syntax_tree(), info.site.line)[-1:]
    loops = (
        each for top in functions for each in ast.walk(top) if isinstance(each, (ast.For, ast.comprehension))
    )
    return any(name in named_in(each.iter) for each in loops)


def without_options(example: Example) -> Iterator[Example]:
    """The example without some of the arguments whose default is None: all of them first, and then one."""
    parameters = example.signature.parameters
    given = [
        name
        for name, value in example.values.items()
        if parameters[name].default is None and value is not None
    ]
    counts = sorted(range(1, len(given) + 1), key=lambda count: min(count, len(given) - count))
    subsets = (names for count in counts for names in itertools.combinations(given, count))
    return (example.replacing(dict.fromkeys(names)) for names in itertools.islice(subsets, _MOST_GUESSES))


def structured(
    capture: Capture,
    examples: Sequence[Example],
    explores_all: bool,
    flags: Flags,
    state: Snapshot,
    module_for: Callable[[Variant], TracedModule],
) -> Structured:
    """Each attempt that fails has changed the strategy for good, and so there is a last one."""
    info, needed = capture.info, dict(capture.info.state.needed)
    guesses = [guess for example in examples for guess in without_options(example)] if explores_all else []
    while True:
        capture.rewriter.rewrite(state.seen.values())
        info.state.needed = dict(needed)
        explorer = Explorer(capture, flags, state, explores_all)
        try:
            result = _built(explorer, explorer.steps(examples, guesses), capture, module_for)
            _confirm(result.module, explorer, capture, flags)
            return result
        except RestartError:
            pass
        except (ParadoxError, TraceError) as error:
            if not capture.strategy.free_inputs:
                info.state.needed = needed
                raise error.refusal() if isinstance(error, ParadoxError) else error from error.__cause__
            capture.strategy.free_inputs.clear()
            capture.strategy.scopes.clear()
        finally:
            capture.example = examples[0]


def _built(
    explorer: Explorer,
    found: list[steps.Step],
    capture: Capture,
    module_for: Callable[[Variant], TracedModule],
) -> Structured:
    recorders = [each.recorder for each in explorer.recordings]
    whole = {place for recorder in recorders for place in recorder.known.whole}
    graph = graph_of(capture.info, steps.with_keeps(steps.without_unused(found)), whole)
    variant = Variant({path: flag for each in recorders for path, flag in each.flags_read.items()}, graph)
    is_needed = (
        explorer.has_forks or any(step.target is loop for step in found) or bool(capture.strategy.held)
    )
    natural = [each for each in recorders if isinstance(each, PathRecorder) and not each.forced]
    pins = {site: pin for each in natural for site, pin in each.assumptions.pins.items()}
    return Structured(variant, module_for(variant), is_needed, pins, explorer.unexplored)


def _confirm(traced: TracedModule, explorer: Explorer, capture: Capture, flags: Flags) -> None:
    for position, (history, example, expected) in enumerate(explorer.trials):
        with explorer.after(history) as state, contextlib.nullcontext() if position else noting_route(traced):
            problem = difference_from(expected, traced.forward, example, capture.info, flags, state)
        if problem is not None:
            if _records_more_carefully(capture.strategy, problem):
                raise RestartError
            detail = f"on an example, the graph does not do what the model does: {problem}"
            raise refusal(capture.info.site, detail)


def _records_more_carefully(strategy: Strategy, problem: str) -> bool:
    """First records every round of each loop, then gives up one scope after another."""
    plans = [plan for plan in strategy.scopes.values() if plan.problem is None]
    if any(plan.skips_rounds for plan in plans):
        for plan in plans:
            plan.skips_rounds = False
    elif plans:
        plans[-1].problem = problem
    return bool(plans)
