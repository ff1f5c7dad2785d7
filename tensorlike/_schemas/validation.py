"""Holds a batch against an outline: by generated code, with a diagnosis, or as guards in a graph."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, VALUES, current_level, slow_path_reasons
from tensorlike._base.origin import Origin, caller
from tensorlike._base.recording import is_tracing, recorder_for
from tensorlike._base.torch_private import is_recording_operators
from tensorlike._guards.bindings import Bindings
from tensorlike._match.fast import FastCheck, generate
from tensorlike._match.patterns import Leaf
from tensorlike._nodes.targets import require
from tensorlike._schemas import structure
from tensorlike._schemas.coercion import Casts, casts_of, coerce
from tensorlike._schemas.diagnosis import Diagnosis, failed_text, verdict
from tensorlike._schemas.entries import batch_size_of, entries, joined
from tensorlike._schemas.failures import Failure, label_of, origin_of
from tensorlike._schemas.outline import Batch, CustomCheck, Keys, Outline, TensorEntry, tensor_entries
from tensorlike._schemas.proxy_entries import EntryFollower
from tensorlike._schemas.spaces import SampleReader
from tensorlike._schemas.structure import Found, KeyTree, Substitute, batch_size_fits, find
from tensorlike._spec.spec import ParsedSpec, parsed_spec
from tensorlike._trees.containers import LAZY_STACK, kind_of


class _PlacedCheck(NamedTuple):
    path: Keys
    check: CustomCheck
    optional: bool


class Validator:
    """An outline, prepared for checking batches."""

    def __init__(self, outline: Outline) -> None:
        self._key_tree: KeyTree = structure.key_tree_of(outline)
        declared = [_without_implied_leading(entry) for entry in tensor_entries(outline)]
        late = [_needs_other_keys(entry.spec) for entry in declared]
        self._order: list[int] = sorted(range(len(declared)), key=late.__getitem__)
        self._tensors: list[TensorEntry] = [declared[index] for index in self._order]
        self._checks: list[_PlacedCheck] = list(_checks(outline, (), False))
        self._casts: Casts = casts_of([entry for entry in self._tensors if entry.coerce])
        self._samples = SampleReader(outline)
        self._read: Substitute | None = self._samples.read if self._samples.has_spaces else None
        self._fast: Callable[[list[object]], object] = self._generate_fast

    def run(self, batch: Batch, lazy: bool, bindings: Bindings | None) -> tuple[Batch, Sequence[Failure]]:
        """The batch after coercion, and its failures. While a graph is captured, a failure raises instead."""
        if is_dynamo_compiling():
            return self._capture(batch, lazy, bindings), ()
        fine = False
        if not slow_path_reasons and bindings is None:
            values: list[object] = []
            fine = _gather(batch, self._key_tree, values) and self._fast(values) is not None
            fine = fine and (self._read is None or self._samples.has_plain_containers(batch))
            if fine and not self._checks:
                return batch, ()
        has_work = current_level() != OFF or self._casts or bindings is not None
        if not (has_work or is_tracing() or isinstance(batch, Proxy)):
            return batch, ()
        found: Found = {}
        failures: list[Failure] = []
        find(batch, self._key_tree, (), found, failures, self._read)
        traced = recorder_for([joined(node) for node in found.values()]) is not None
        has_traced_names = bindings is not None and not bindings.is_real and is_tracing()
        if traced or has_traced_names or is_recording_operators():
            return self._capture(batch, lazy, bindings), ()
        if self._casts and not fine:
            refusals: list[Failure] = []
            batch = coerce(batch, self._casts, (), Origin(), refusals)
            find(batch, self._key_tree, (), found, [], self._read)
            failures = refusals + ([] if current_level() == OFF else failures)
        elif current_level() == OFF:
            failures = []
        diagnosis = Diagnosis({} if bindings is None else bindings.scope, failures)
        for entry in () if fine else self._tensors:
            if entry.path in found and (lazy or not failures):
                diagnosis.tensor(entry, found[entry.path])
        for path, check, _ in self._checks if current_level() >= VALUES else ():
            if path in found and (lazy or not failures):
                diagnosis.custom(path, check, found[path])
        if bindings is not None and not failures:
            bindings.scope = diagnosis.scope
        return batch, failures if lazy else failures[:1]

    def _capture(self, batch: Batch, lazy: bool, bindings: Bindings | None) -> Batch:
        origin = caller("validate", None)
        if lazy:
            where = origin.site.location
            raise SpecError(
                f"a graph stops at its first failure, so it cannot report them all; drop lazy at {where}"
            )
        if self._casts:
            batch = coerce(batch, self._casts, (), origin)
        found = structure.find_or_raise(batch, self._key_tree, (), origin, False, self._read)
        opened = structure.open_proxies(self._key_tree, (), found, origin)
        leaves = [
            Leaf(value, spec, origin_of(entry.path, origin))
            for entry in self._tensors
            for value in joined(found.get(entry.path))
            for spec in _clauses(entry)
        ]
        bindings = bindings or Bindings({})
        bindings.match(leaves, {})
        if not is_dynamo_compiling() or current_level() >= VALUES:
            for custom in self._checks:
                _capture_custom(custom, found.get(custom.path), origin)
        for path, proxy in opened:
            EntryFollower(self._tensors, bindings, origin).follow(proxy, path)
        return batch

    def _generate_fast(self, values: list[object]) -> object:
        """Generates `_fast` on first use, so that a schema that is only saved or traced costs nothing."""
        checks = [
            FastCheck(f"values[{index}]", stated)
            for index, entry in zip(self._order, self._tensors, strict=True)
            for stated in _fewest_specs(entry)
        ]
        self._fast = generate(("values",), checks)
        return self._fast(values)


def _clauses(entry: TensorEntry) -> list[str]:
    return [*[shape for _, shape in entry.leading], entry.spec]


def _fewest_specs(entry: TensorEntry) -> list[ParsedSpec]:
    """The Specs of an entry, merged where they can be: `[batch ...]` and `[_ 4]` become `[batch 4]`."""
    *leading, own = [parsed_spec(spec) for spec in _clauses(entry)]
    if len(leading) == 1 and len(own.shapes) == 1:
        axes, head = leading[0].shapes[0].head, own.shapes[0].head
        if len(axes) <= len(head) and all(axis.kind == "any" for axis in head[: len(axes)]):
            return [own._replace(shapes=(own.shapes[0]._replace(head=axes + head[len(axes) :]),))]
    return [*leading, own]


def _needs_other_keys(spec: str) -> bool:
    """Whether a size such as `n+1` uses a name that this Spec does not bind, so that others must go first."""
    axes = [axis for shape in parsed_spec(spec).shapes for axis in shape.axes()]
    used = {name for axis in axes if axis.kind == "size" for name in axis.names()}
    index = parsed_spec(spec).index_axis()
    used.update(() if index is None else index.names())
    return bool(used - {axis.text for axis in axes})


def _without_implied_leading(entry: TensorEntry) -> TensorEntry:
    """Drops the batch sizes with which the entry's own shape starts anyway."""

    def implied(text: str) -> bool:
        axes = parsed_spec(text).shapes[0].head
        return all(shape.head[: len(axes)] == axes for shape in parsed_spec(entry.spec).shapes)

    return entry._replace(leading=tuple(pair for pair in entry.leading if not implied(pair[1])))


def _checks(outline: Outline, path: Keys, optional: bool) -> Iterator[_PlacedCheck]:
    optional = optional or outline.optional or (bool(path or outline.spec) and outline.may_be_absent())
    for key, child in outline.keys.items():
        yield from _checks(child, (*path, key), optional)
    for check in outline.checks:
        yield _PlacedCheck(path, check, optional)


def _capture_custom(custom: _PlacedCheck, node: object, origin: Origin) -> None:
    if custom.optional and isinstance(node, Proxy):
        raise SpecError(
            f"{label_of(custom.path)}: a graph cannot skip a custom check when an optional key is absent; "
            f"use a Spec's rules or fx_passes.trace (at {origin.site.location})"
        )
    for value in joined(node):
        condition = verdict(custom.check, value, custom.path)
        require(condition, failed_text(custom.check), (), origin_of(custom.path, origin))


def _gather(node: Any, key_tree: KeyTree, values: list[object]) -> bool:
    """Appends what stands at each tensor's place. False leaves it to `find` to say if that is a fault."""
    _, keys, strict, batch_size = key_tree
    if keys is None:
        values.append(node)
        return True
    table: dict[Hashable, object] | None
    if type(node) is dict:
        table = node
    elif type(node) is getattr(sys.modules.get("tensordict"), "TensorDict", None):
        if batch_size is not None and not batch_size_fits(node.batch_size, batch_size):
            return False
        table = dict(node.items())
    else:
        table = None if kind_of(node) is LAZY_STACK else entries(node)
        if table is None or (batch_size is not None and not batch_size_fits(batch_size_of(node), batch_size)):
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


def _tensor_count(key_tree: KeyTree) -> int:
    keys = key_tree[1]
    return 1 if keys is None else sum(_tensor_count(child) for _, child in keys)
