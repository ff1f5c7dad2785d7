"""Holds a batch against an outline: by generated code, with a diagnosis, or as guards in a graph."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, VALUES, current_level, slow_path_reasons
from tensorlike._base.origin import Origin, caller, location
from tensorlike._base.recording import is_tracing, recorder_for
from tensorlike._base.torch_private import is_recording_operators
from tensorlike._guards.bindings import Bindings
from tensorlike._match.fast import Entry, generate
from tensorlike._match.patterns import Leaf
from tensorlike._nodes.targets import require
from tensorlike._schemas.coercion import casts_of, coerce
from tensorlike._schemas.diagnosis import Diagnosis, failed_text, verdict
from tensorlike._schemas.entries import batch_size_of, entries, joined
from tensorlike._schemas.failures import Failure, label_of, origin_of
from tensorlike._schemas.outline import CustomCheck, Keys, Outline, TensorEntry, slots
from tensorlike._schemas.proxy_entries import Follower
from tensorlike._schemas.spaces import SampleReader
from tensorlike._schemas.structure import (
    Found,
    KeyTree,
    Reader,
    batch_size_fits,
    find,
    frame_of,
    open_proxies,
    raise_first,
    uneven_stacks,
)
from tensorlike._spec.shapes import ANY, SIZE, names_in
from tensorlike._spec.spec import ParsedSpec, parsed_spec
from tensorlike._trees.containers import LAZY_STACK, kind_of


class _Custom(NamedTuple):
    path: Keys
    check: CustomCheck
    optional: bool


class Validator:
    """An outline, prepared for checking batches."""

    def __init__(self, outline: Outline) -> None:
        self._frame: KeyTree = frame_of(outline)
        declared = [_without_implied_leading(slot) for slot in slots(outline)]
        self._order: list[int] = sorted(
            range(len(declared)), key=lambda n: _needs_other_keys(declared[n].spec)
        )
        self._slots: list[TensorEntry] = [declared[index] for index in self._order]
        self._customs: list[_Custom] = list(_customs(outline, (), False))
        self._casts: Any = casts_of([slot for slot in self._slots if slot.coerce])
        self._samples = SampleReader(outline)
        self._read: Reader | None = self._samples.read if self._samples.has_spaces else None
        self._fast: Callable[[list[Any]], object] = self._generate_fast

    def run(self, batch: Any, lazy: bool, bindings: Bindings | None) -> tuple[Any, Sequence[Failure]]:
        """The batch after coercion, and its failures. While a graph is captured, a failure raises instead."""
        if is_dynamo_compiling():
            return self._capture(batch, lazy, bindings), ()
        fine = False
        if not slow_path_reasons and bindings is None:
            values: list[Any] = []
            fine = _gather(batch, self._frame, values) and self._fast(values) is not None
            fine = fine and (self._read is None or self._samples.has_plain_containers(batch))
            if fine and not self._customs:
                return batch, ()
        has_work = current_level() != OFF or self._casts or bindings is not None
        if not (has_work or is_tracing() or isinstance(batch, Proxy)):
            return batch, ()
        found: Found = {}
        failures: list[Failure] = []
        find(batch, self._frame, (), found, failures, self._read)
        traced = recorder_for([joined(node) for node in found.values()]) is not None
        has_traced_names = bindings is not None and not bindings.is_real and is_tracing()
        if traced or has_traced_names or is_recording_operators():
            return self._capture(batch, lazy, bindings), ()
        if self._casts and not fine:
            refusals: list[Failure] = []
            batch = coerce(batch, self._casts, (), Origin(), refusals)
            find(batch, self._frame, (), found, [], self._read)
            failures = refusals + ([] if current_level() == OFF else failures)
        elif current_level() == OFF:
            failures = []
        diagnosis = Diagnosis({} if bindings is None else bindings.scope, failures)
        for slot in () if fine else self._slots:
            if slot.path in found and (lazy or not failures):
                diagnosis.tensor(slot, found[slot.path])
        for path, check, _ in self._customs if current_level() >= VALUES else ():
            if path in found and (lazy or not failures):
                diagnosis.custom(path, check, found[path])
        if bindings is not None and not failures:
            bindings.scope = diagnosis.scope
        return batch, failures if lazy else failures[:1]

    def _capture(self, batch: Any, lazy: bool, bindings: Bindings | None) -> Any:
        origin = caller("validate", None)
        if lazy:
            where = location(origin.file, origin.line, origin.function)
            raise SpecError(
                f"a graph stops at its first failure, so it cannot report them all; drop lazy at {where}"
            )
        if self._casts:
            batch = coerce(batch, self._casts, (), origin)
        found: Found = {}
        failures: list[Failure] = []
        find(batch, self._frame, (), found, failures, self._read)
        raise_first(failures + uneven_stacks(found), origin)
        opened = open_proxies(self._frame, (), found, origin)
        leaves = [
            Leaf(value, spec, origin_of(slot.path, origin))
            for slot in self._slots
            for value in joined(found.get(slot.path))
            for spec in _clauses(slot)
        ]
        bindings = bindings or Bindings({})
        bindings.match(leaves, {})
        if not is_dynamo_compiling() or current_level() >= VALUES:
            for custom in self._customs:
                _capture_custom(custom, found.get(custom.path), origin)
        for path in opened:
            Follower(self._slots, bindings, origin).follow(found[path], path)
        return batch

    def _generate_fast(self, values: list[Any]) -> object:
        """Takes its own place on first use, so that a schema that is only saved or traced costs nothing."""
        checks = [
            Entry(f"values[{index}]", stated)
            for index, slot in zip(self._order, self._slots, strict=True)
            for stated in _fewest_statements(slot)
        ]
        self._fast = generate(("values",), checks)
        return self._fast(values)


def _clauses(slot: TensorEntry) -> list[str]:
    return [*[shape for _, shape in slot.leading], slot.spec]


def _fewest_statements(slot: TensorEntry) -> list[ParsedSpec]:
    """`[batch ...]` and `[_ 4]` say the same as `[batch 4]`, which is quicker to check."""
    *leading, own = [parsed_spec(spec) for spec in _clauses(slot)]
    if len(leading) == 1 and len(own.shapes) == 1:
        axes, head = leading[0].shapes[0].head, own.shapes[0].head
        if len(axes) <= len(head) and all(axis.kind == ANY for axis in head[: len(axes)]):
            return [own._replace(shapes=(own.shapes[0]._replace(head=axes + head[len(axes) :]),))]
    return [*leading, own]


def _needs_other_keys(spec: str) -> bool:
    """Whether a size such as `n+1` uses a name that this Spec does not bind, so that others must go first."""
    axes = [axis for shape in parsed_spec(spec).shapes for axis in shape.axes()]
    used = {name for axis in axes if axis.kind == SIZE for name in names_in(axis.value)}
    return bool(used - {axis.text for axis in axes})


def _without_implied_leading(slot: TensorEntry) -> TensorEntry:
    """Drops the batch sizes with which the slot's own shape starts anyway."""

    def implied(text: str) -> bool:
        axes = parsed_spec(text).shapes[0].head
        return all(shape.head[: len(axes)] == axes for shape in parsed_spec(slot.spec).shapes)

    return slot._replace(leading=tuple(pair for pair in slot.leading if not implied(pair[1])))


def _customs(outline: Outline, path: Keys, optional: bool) -> Iterator[_Custom]:
    optional = optional or outline.optional or (bool(path or outline.spec) and outline.may_be_absent())
    for key, child in outline.keys.items():
        yield from _customs(child, (*path, key), optional)
    for check in outline.checks:
        yield _Custom(path, check, optional)


def _capture_custom(custom: _Custom, node: Any, origin: Origin) -> None:
    if custom.optional and isinstance(node, Proxy):
        where = location(origin.file, origin.line, origin.function)
        raise SpecError(
            f"{label_of(custom.path)}: a graph cannot skip a custom check when an optional key is absent; "
            f"use a Spec's rules or fx_passes.trace (at {where})"
        )
    for value in joined(node):
        condition = verdict(custom.check, value, custom.path)
        require(condition, failed_text(custom.check), (), origin_of(custom.path, origin))


def _gather(node: Any, frame: KeyTree, values: list[Any]) -> bool:
    """Appends what stands at each tensor's place. False leaves it to `find` to say if that is a fault."""
    _, keys, strict, batch_size = frame
    if keys is None:
        values.append(node)
        return True
    table: Any
    if type(node) is dict:
        table = node
    elif type(node) is getattr(sys.modules.get("tensordict"), "TensorDict", None):
        if batch_size is not None and not batch_size_fits(node.batch_size, batch_size):
            return False
        table = dict(node.items())
    else:
        table = None if kind_of(node) is LAZY_STACK else entries(node)
        sizes = None if batch_size is None else batch_size_of(node)
        if table is None or (sizes is not None and not batch_size_fits(sizes, batch_size)):
            return False
    present = 0
    for key, child in keys:
        value = table.get(key)
        if value is None:
            if not child[0] or key[-1:].isdecimal():  # a dict may hold "0" as 0
                return False
            values.extend([None] * _tensor_count(child))
            continue
        present += 1
        if child[1] is None:
            values.append(value)
        elif not _gather(value, child, values):
            return False
    return not strict or present == len(table)


def _tensor_count(frame: KeyTree) -> int:
    return 1 if frame[1] is None else sum(_tensor_count(child) for _, child in frame[1])
