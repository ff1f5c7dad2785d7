"""The names that a run of guards shares, whether those guards are being checked or recorded."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.fx import Proxy

from tensorlike import _nodes
from tensorlike._base.origin import Origin
from tensorlike._base.recording import GuardRecorder, ProxyRecorder, is_tracing, recorder_for
from tensorlike._base.torch_private import inline_only
from tensorlike._base.types import Sizes
from tensorlike._match.matcher import Scope, size_in, with_sizes
from tensorlike._match.patterns import Leaf, Pattern, flatten
from tensorlike._nodes.targets import StoredClause, bound_size
from tensorlike._proxies.predictions import attach, learn, learn_sizes
from tensorlike._spec.spec import parsed_spec


class _Trace(NamedTuple):
    """The chain of `match` nodes that the guards so far have recorded."""

    recorder: GuardRecorder
    scope: Scope  # what stands for the result of the last node
    known: dict[str, object]  # stand-ins for the names
    settled: frozenset[str]  # the names that are bound for good, whatever the input

    def after(self, scope: Scope, clauses: tuple[StoredClause, ...], sizes: Mapping[str, object]) -> "_Trace":
        """A check that can bind nothing new leaves the chain as it is, and so may stand in a graph's loop."""
        specs = [parsed_spec(pattern) for pattern, *_ in clauses if isinstance(pattern, str)]
        names = {*sizes, *(name for spec in specs for name in spec.names())}
        if len(specs) == len(clauses) and names <= self.settled:
            return self
        bound = {*sizes, *(name for spec in specs for name in spec.settled_names())}
        return self._replace(scope=scope, settled=self.settled | bound)

    def is_running(self) -> bool:
        if not isinstance(self.recorder, ProxyRecorder):
            return self.recorder is recorder_for()
        return is_tracing() and not self.recorder.tracer.graph.find_nodes(op="output")


class Bindings:
    """The names bound so far. `scope` holds real sizes; once a guard is recorded, `trace` takes over."""

    __slots__ = ("_traced_sizes", "is_real", "scope", "trace")

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.trace: _Trace | None = None
        self._traced_sizes: dict[str, object] | None = None
        self.is_real = True  # while neither of those is set; the fast paths cannot afford a property

    @inline_only
    def give(self, sizes: Mapping[str, object]) -> None:
        """Binds names to sizes that do not come from a tensor."""
        traced = {name: size for name, size in sizes.items() if isinstance(recorder_for(size), ProxyRecorder)}
        self.scope = with_sizes(self.scope, {name: sizes[name] for name in sizes if name not in traced})
        self._traced_sizes = traced or None
        self.is_real = self.trace is None and not traced

    @inline_only
    def enforce(self, value: object, pattern: Pattern, origin: Origin) -> None:
        """Holds a value, which may be a container, against a pattern."""
        shared, *others = flatten(value, pattern, origin)
        self.match(shared.leaves, {})
        done = [self]
        for group in others:
            done.append(Bindings({}) if group.parent is None else done[group.parent].fork())
            if group.parent is None:
                done[-1].give(group.sizes)
            done[-1].match(group.leaves, {})

    def fork(self) -> "Bindings":
        """A copy whose further names stay its own."""
        copy = Bindings(self.scope)
        copy._traced_sizes, copy.is_real = self._traced_sizes, self.is_real
        if self.trace is not None:
            copy.trace = self.trace._replace(known=dict(self.trace.known))
        return copy

    def match(self, leaves: Sequence[Leaf], sizes: Mapping[str, object]) -> None:
        if leaves:
            values = tuple([leaf.value for leaf in leaves])
            self.match_clauses(values, tuple([(leaf.pattern, *leaf.origin) for leaf in leaves]), sizes)

    def match_clauses(
        self, values: tuple[object, ...], clauses: tuple[StoredClause, ...], sizes: Mapping[str, object]
    ) -> None:
        """Checks or records what a `match` node with these arguments would."""
        trace = self._running_trace(values)
        if trace is not None:
            trace = trace.after(_nodes.match(values, clauses, trace.scope, sizes), clauses, sizes)
        else:
            sizes = {**(self._traced_sizes or {}), **sizes}
            recorder = recorder_for(values, sizes)
            if recorder is None:
                self.scope = _nodes.match(values, clauses, self.scope, sizes)
                return
            sizes = {**self.real_sizes(), **sizes}
            scope = _nodes.match(values, clauses, None, sizes)
            trace = _Trace(recorder, scope, {}, frozenset()).after(scope, clauses, sizes)
        self.trace, self.is_real = trace, False
        learn_sizes(sizes, trace.known)
        for value, (pattern, *origin) in zip(values, clauses, strict=True):
            if isinstance(value, Proxy) and isinstance(pattern, str):
                learn(value, parsed_spec(pattern), str(origin[0]), trace.known)

    def real_sizes(self) -> dict[str, Sizes]:
        return {name: binding[0] for name, binding in self.scope.items()}

    def size(self, name: str) -> object:
        trace = self._running_trace(())
        if self._traced_sizes is not None and name in self._traced_sizes:
            return self._traced_sizes[name]
        if trace is None or size_in(self.scope, name) is not None:
            return bound_size(self.scope, name)
        size: object = _nodes.bound(trace.scope, name)
        if isinstance(size, Proxy) and name in trace.known:
            attach(size, trace.known[name])
        return size

    def _running_trace(self, values: tuple[object, ...]) -> _Trace | None:
        """Forgets a trace that has ended, since a `Dims` kept on a module outlives it."""
        trace = self.trace
        if trace is not None:
            recorder = recorder_for(values)
            if not (trace.is_running() if recorder is None else recorder == trace.recorder):
                self.trace, self.is_real = None, self._traced_sizes is None
        return self.trace
