"""Holds one value against a Spec, or against the pattern of a container."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fx_passes._lowering.checks import shapes, values
from fx_passes._lowering.checks.shapes import Names, ShapeMatch, first_that_fits, given, merged, rank_fits
from fx_passes._lowering.emitter import Emitter, NotLowerableError
from fx_passes._lowering.proxy import Condition, Proxy, is_traced, text_of
from tensorlike._internal import TORCH_NAMES, Origin, ParsedPattern, ParsedSpec, Pattern, Rules, parsed_spec


class ValueCheck(NamedTuple):
    """Emits the assertions about one value of one guard, whose messages name `origin`."""

    emit: Emitter
    origin: Origin
    assumed: bool

    def at(self, origin: Origin) -> "ValueCheck":
        return self._replace(origin=origin)

    def message(self, problem: str) -> str:
        return self.emit.message(self.origin, problem, self.assumed)

    def expect(self, condition: Condition, expected: str, unless: Condition = False) -> None:
        self.emit.require(self.emit.any_of(unless, condition), self.message("expected " + expected))

    def pattern(self, value: object, pattern: Pattern, names: Names) -> Names:
        """Returns the names that are bound afterwards."""
        parsed = ParsedPattern(pattern)
        if parsed.spec is not None:
            return self._specs(value, [parsed.spec], names)
        children = parsed.children()
        specs = [parsed_spec(child.pattern) for child in children if isinstance(child.pattern, str)]
        if parsed.form == "own names":
            self.pattern(value, children[0].pattern, given(parsed.braced_sizes(value)))
            return names
        if parsed.form == "optional" and specs:  # or a key that may be absent, for which `get` gives None
            return self._specs(value, [specs[0]._replace(optional=True)], names)
        if (
            parsed.form == "either"
            and len(specs) == len(children)
            and len({(s.rules, s.requires_grad) for s in specs}) == 1
        ):
            return self._specs(value, specs, names)
        for child, part in zip(children, self._parts(value, parsed), strict=True):
            origin = self.origin.named(self.origin.label + child.step)
            names = self.at(origin).pattern(part, child.pattern, names)
        return names

    def _parts(self, value: Any, pattern: ParsedPattern) -> list[object]:
        """The value of each of the pattern's children."""
        emit, keys = self.emit, [child.key for child in pattern.children()]
        if pattern.form == "all":
            return [value for _ in keys]
        if pattern.form == "fields":
            return [emit.call(getattr, value, key) for key in keys]
        if pattern.form == "keys":
            return [value.get(key) for key in keys]
        if pattern.form == "items":  # a tensor has a length and items too
            expected, is_tensor = f"a tuple of {pattern.length}", emit.call(torch.is_tensor, value)
            emit.require_type(emit.negated(is_tensor), self.message("expected " + expected))
            self.expect(emit.call(len, value) == pattern.length, expected)
            return [value[key] for key in keys]
        raise NotLowerableError(
            "a graph cannot loop over a container or branch on its type; annotate a tuple of fixed length, "
            "or guard the items where they are used"
        )

    def options(self, value: object, options: Mapping[str, object]) -> None:
        """Holds `value` against `Spec(**options)`, where some options are traced. `rank` is one too."""
        emit = self.emit
        traced = {name: option for name, option in options.items() if is_traced(option)}
        rules = {name: option for name, option in options.items() if name in Rules._fields}
        spec = ParsedSpec.from_options({name: options[name] for name in options.keys() - {*traced, *rules}})
        self._specs(value, [spec], {})
        if not isinstance(value, Proxy):
            return
        tensor, absent = emit.tensor(value, spec.optional, self.message("expected a tensor"))
        dtypes = [
            name
            for entry in _several(traced.get("dtype", ()))
            for name in ([entry] if is_traced(entry) else ParsedSpec.from_options({"dtype": entry}).dtypes)
        ]
        for expected, condition in self._dtype_and_device(tensor, dtypes, traced.get("device")):
            self.expect(condition, expected, absent)
        if ranks := _several(traced.get("rank", ())):
            emit.pin(tensor, rank=True)
            fits = emit.any_of(*(tensor.dim() == rank for rank in ranks))
            self.expect(fits, "rank " + " or ".join(map(text_of, ranks)), absent)
        if any(name in traced and not isinstance(option, Proxy) for name, option in rules.items()):
            raise NotLowerableError("its bounds are a list of traced values; stack them into one tensor")
        if rules:
            self._rules(tensor, absent, Rules.read(rules), None)

    def _specs(self, value: object, specs: list[ParsedSpec], names: Names) -> Names:
        """The first of `specs` that fits binds the names. They agree on values and gradients."""
        emit = self.emit
        specs = [spec for spec in specs if spec.library in (None, "torch")]
        if not specs:
            raise NotLowerableError("a lowered guard can only check torch's tensors")
        first, optional = specs[0], any(spec.optional for spec in specs)
        if not isinstance(value, Proxy):
            self.expect(optional and value is None, "a tensor")
            return names
        tensor, absent = emit.tensor(value, optional, self.message("expected a tensor"))
        if len(specs) == 1:
            fits, bound = self._shapes(tensor, first, names, must_fit=absent is False)
            self.expect(fits, shapes.described(first, names), absent)
            for expected, condition in self._dtype_and_device(tensor, first.dtypes, first.device):
                self.expect(condition, expected, absent)
        else:
            fits, bound = first_that_fits(emit, [self._attempt(tensor, spec, names) for spec in specs])
            self.expect(fits, " or ".join(spec.text for spec in specs), absent)
        if first.requires_grad is not None:
            self._gradient(tensor, absent, first.requires_grad)
        if first.rules is not None:
            self._index(tensor, absent, first, bound)
            self._rules(tensor, absent, first.rules, values.sole_float(specs))
        return bound if absent is False else merged(emit, absent, names, bound)

    def meets(self, value: object, text: str | None = None) -> Condition:
        """Whether `value` is a tensor with this metadata."""
        if not isinstance(value, Proxy):
            return False
        tensor, is_tensor = self.emit.any_tensor(value)
        return self.emit.all_of(is_tensor, text is None or self._attempt(tensor, parsed_spec(text), {})[0])

    def _attempt(self, tensor: Proxy, spec: ParsedSpec, names: Names) -> tuple[Condition, Names]:
        fits, bound = self._shapes(tensor, spec, names, must_fit=False)
        others = [condition for _, condition in self._dtype_and_device(tensor, spec.dtypes, spec.device)]
        return self.emit.all_of(fits, *others), bound

    def _shapes(
        self, tensor: Proxy, spec: ParsedSpec, names: Names, must_fit: bool
    ) -> tuple[Condition, Names]:
        """With `must_fit` a wrong rank is an error at once, which makes the sizes simpler to read."""
        self.emit.pin(tensor, rank=spec.says_shape())
        attempts = []
        for shape in spec.shapes:
            rank = rank_fits(shape, tensor)
            if must_fit and len(spec.shapes) == 1:
                self.expect(rank, shapes.described(spec, names))
                rank = True
            match = ShapeMatch(self.emit, shape, tensor, names, rank_is_known=rank is True)
            attempts.append((self.emit.all_of(rank, match.fits), match.names))
        return first_that_fits(self.emit, attempts)

    def _dtype_and_device(
        self, tensor: Proxy, dtypes: Sequence[object], device: object
    ) -> Iterator[tuple[str, Condition]]:
        self.emit.pin(tensor, dtype=len(dtypes) > 0, device=device is not None)
        if dtypes:
            fits = self.emit.any_of(*(self._has_dtype(tensor, entry) for entry in dtypes))
            yield "dtype " + " or ".join(map(text_of, dtypes)), fits
        if device is not None:
            yield "device " + text_of(device), self._is_on(tensor, device)

    def _has_dtype(self, tensor: Proxy, entry: object) -> Condition:
        if isinstance(entry, Proxy):
            return tensor.dtype == entry
        if entry in ("floating", "complex"):
            return tensor.is_floating_point() if entry == "floating" else tensor.is_complex()
        dtypes = sorted(parsed_spec(f"{entry}[...]").torch_dtypes(), key=str)
        # torch names integers of 1 to 7 bits, but computes nothing with them.
        usable = [dtype for dtype in dtypes if not re.fullmatch("[iu][1-7]", TORCH_NAMES[dtype])]
        return self.emit.any_of(*(tensor.dtype == dtype for dtype in usable))

    def _is_on(self, tensor: Proxy, device: object) -> Condition:
        if isinstance(device, Proxy):
            is_type = device.node.target is getattr and device.node.args[1] == "type"
            return (tensor.device.type if is_type else tensor.device) == device
        kind, _, index = str(device).partition(":")
        # A device without an index is number 0, and `get_device` gives -1 for it.
        numbered = not index or (
            tensor.get_device() == int(index) if int(index) else tensor.get_device() <= 0
        )
        return self.emit.all_of(tensor.device.type == kind, numbered)

    def _gradient(self, tensor: Proxy, absent: Condition, requires_grad: bool) -> None:
        message = self.message(
            "expected " + ("a tensor that requires grad" if requires_grad else "a detached tensor")
        )
        self.emit.require_gradient(tensor, requires_grad, message, unless=absent)

    def _index(self, tensor: Proxy, absent: Condition, spec: ParsedSpec, names: Names) -> None:
        stated, axis = None if spec.rules is None else spec.rules.index, spec.index_axis()
        if stated is None:
            return
        valid: list[Condition] = []
        size = int(stated) if axis is None else shapes.stated_size(self.emit, names, axis, valid)
        words = f"indices in 0..{text_of(size)}-1" if is_traced(size) else f"indices in 0..{size - 1}"
        self.expect(self.emit.all_of(*valid), words, absent)
        indices = tensor.long()  # a narrower dtype would wrap the size round
        self.emit.require_all((indices >= 0) & (indices < size), self.message("expected " + words), absent)

    def _rules(self, tensor: Proxy, absent: Condition, rules: Rules, known: torch.dtype | None) -> None:
        for expected, condition in values.preconditions(self.emit, tensor, rules, known):
            self.expect(condition, expected, absent)
        if (found := values.interval(self.emit, tensor, rules, known)) is not None:
            words, pair, rules = found
            self.emit.require_equal(
                *pair, self.message("; ".join(f"expected {each}" for each in words)), absent
            )
        for expected, mask in values.masks(self.emit, tensor, rules, known):
            self.emit.require_all(mask, self.message("expected " + expected), unless=absent)


def _several(option: object) -> Sequence[object]:
    return option if isinstance(option, (tuple, list)) else (option,)
