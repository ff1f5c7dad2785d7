"""Lowers each kind of guard node, or says why it cannot."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate, map_arg

from fx_passes._graph.guards import arguments_of, expression_text, metadata_nodes
from fx_passes._lowering import values as value_rules
from fx_passes._lowering.emitter import Emitter, NotLowerableError, replace_uses
from fx_passes._lowering.shapes import Names, ShapeMatch, given, merged, rank_fits
from fx_passes._runtime.premises import ADVICE, premises
from tensorlike import Spec
from tensorlike._internal import (
    ANY_SHAPE,
    NOT_NONE,
    TORCH_NAMES,
    Origin,
    ParsedSpec,
    Pattern,
    Rules,
    _nodes,
    filled,
    parse_dtypes,
    parsed_spec,
    patterns,
    ranks_shape,
    sizes_text,
    torch_dtypes,
)

_GIVE_A_BOOL: tuple[object, ...] = (bool, operator.not_, operator.is_, operator.is_not)
_COMPARISONS: tuple[object, ...] = (
    operator.eq,
    operator.ne,
    operator.lt,
    operator.le,
    operator.gt,
    operator.ge,
)


class Lowering:
    """Emits the code for one node after another, and carries the bound names between them."""

    def __init__(self, emit: Emitter) -> None:
        self.emit = emit
        self._metadata: set[Node] = metadata_nodes(emit.graph)
        self._scopes: dict[Node, Names] = {}
        self._assumed = False

    def lower(self, node: Node) -> None:
        if node.target is _nodes.bound:
            self._bound(node)
            return
        lowerers: dict[object, Callable[..., Names | None]] = {
            _nodes.match: self._match,
            _nodes.match_options: self._match_options,
            _nodes.require: self._require,
            _nodes.has_type: self._has_type,
            premises: self._premises,
        }
        if node.target not in lowerers:
            raise NotLowerableError("only this library can check it")
        arguments: Any = map_arg(arguments_of(node), self.emit.proxy)
        arguments = dict(arguments)
        self._assumed = arguments.pop("assumed")
        self._scopes[node] = lowerers[node.target](**arguments) or {}

    def _message(self, origin: Origin, problem: str) -> str:
        return self.emit.message(origin, problem, self._assumed)

    def _expect(self, condition: Any, origin: Origin, expected: str) -> None:
        self.emit.require(condition, self._message(origin, "expected " + expected))

    def _names_of(self, scope: Node | None) -> Names:
        if scope is not None and scope not in self._scopes:
            raise NotLowerableError("its names come from outside the graph")
        return {} if scope is None else self._scopes[scope]

    def _bound(self, node: Node) -> None:
        scope, name = node.args
        assert isinstance(scope, Node)
        names = self._names_of(scope)
        known = names.get(str(name)) or names.get(f"*{name}") or names.get(f"{{{name}}}")
        if known is None:
            raise NotLowerableError(f"no check has bound {name!r}")
        self.emit.require(known.bound, f"no check has bound {name!r}")
        size = map_aggregate(known.size, lambda part: part.node if isinstance(part, Proxy) else part)
        replace_uses(node, size)
        if isinstance(size, Node):
            self._metadata.add(size)

    def _match(
        self, values: Sequence[Any], clauses: Sequence[Any], scope: Any, sizes: dict[str, Any] | None
    ) -> Names:
        names = {**self._names_of(None if scope is None else scope.node), **given(sizes or {})}
        for value, clause in zip(values, clauses, strict=True):
            names = self._pattern(value, clause[0], names, Origin(*clause[1:]))
        return names

    def _pattern(self, value: Any, pattern: Pattern, names: Names, origin: Origin) -> Names:
        if isinstance(pattern, str):
            spec = parsed_spec(pattern)
            return self._spec(value, [spec], spec.rules, names, origin)
        tag, *parts = pattern
        tag = patterns.OPTIONAL if tag == patterns.IF_SET else tag  # `get` gives None for an absent key
        if tag == patterns.OWN_NAMES:
            sizes = {name: patterns.braced_value(name, value, {"self": value}) for name in parts[1:]}
            self._pattern(value, parts[0], given(sizes), origin)
            return names
        if tag in (patterns.EITHER, patterns.OPTIONAL) and all(isinstance(part, str) for part in parts):
            specs = [parsed_spec(part) for part in parts]
            if tag == patterns.OPTIONAL:
                return self._spec(value, [specs[0]._replace(optional=True)], specs[0].rules, names, origin)
            if all(spec.rules == specs[0].rules for spec in specs):
                return self._spec(value, specs, specs[0].rules, names, origin)
        for step, child, part in self._children(value, tag, parts, origin):
            if part is not None:
                names = self._pattern(child, part, names, origin.named(origin.label + step))
        return names

    def _children(self, value: Any, tag: str, parts: list[Any], origin: Origin) -> list[tuple[str, Any, Any]]:
        emit = self.emit
        if tag == patterns.ALL:
            return [("", value, part) for part in parts]
        if tag == patterns.FIELDS:
            return [("." + name, emit.call(getattr, value, name), part) for name, part in parts]
        if tag == patterns.KEYS:
            return [(f"[{key!r}]", value.get(key), part) for key, part in parts]
        if tag == patterns.ITEMS:
            expected = f"a tuple of {len(parts)}"
            if emit.target != "script":  # a tensor has a length and items too
                self._expect(emit.negated(emit.call(torch.is_tensor, value)), origin, expected)
            self._expect(emit.call(len, value) == len(parts), origin, expected)
            return [(f"[{index}]", value[index], part) for index, part in enumerate(parts)]
        raise NotLowerableError(
            "a graph cannot loop over a container or branch on its type; annotate a tuple of fixed length, "
            "or guard the items where they are used"
        )

    def _spec(
        self, value: Any, specs: list[ParsedSpec], rules: Rules | None, names: Names, origin: Origin
    ) -> Names:
        """The first of `specs` that fits binds the names."""
        emit = self.emit
        specs = [spec for spec in specs if spec.library in (None, "torch")]
        if not specs:
            raise NotLowerableError("a lowered guard can only check torch's tensors")
        optional = any(spec.optional for spec in specs)
        if not isinstance(value, Proxy):
            self._expect(optional and value is None, origin, "a tensor")
            return names
        tensor, absent = emit.tensor(value, optional, self._message(origin, "expected a tensor"))
        if len(specs) == 1:
            fits, bound = self._shapes(tensor, specs[0], names, origin if absent is False else None)
            self._expect(emit.any_of(absent, fits), origin, _shapes_text(specs[0], names))
            for expected, condition in self._options(tensor, specs[0].dtypes, specs[0].device):
                self._expect(emit.any_of(absent, condition), origin, expected)
        else:
            attempts = []
            for spec in specs:
                fits, bound = self._shapes(tensor, spec, names, None)
                options = [condition for _, condition in self._options(tensor, spec.dtypes, spec.device)]
                attempts.append((emit.all_of(fits, *options), bound))
            fits, bound = self._first_that_fits(attempts)
            self._expect(emit.any_of(absent, fits), origin, " or ".join(spec.text for spec in specs))
        if rules is not None:
            known = value_rules.sole_float([dtype for spec in specs for dtype in spec.dtypes or ("any",)])
            self._rules(tensor, absent, rules, origin, known)
        return bound if absent is False else merged(emit, absent, names, bound)

    def _shapes(
        self, tensor: Any, spec: ParsedSpec, names: Names, origin: Origin | None
    ) -> tuple[Any, Names]:
        """With an `origin` a wrong rank is an error at once, which makes the sizes simpler to read."""
        self.emit.pin(tensor, rank=spec.shapes != ANY_SHAPE)
        attempts = []
        for shape in spec.shapes:
            rank = rank_fits(shape, tensor)
            if origin is not None and len(spec.shapes) == 1:
                self._expect(rank, origin, _shapes_text(spec, names))
                rank = True
            match = ShapeMatch(self.emit, shape, tensor, names, rank_is_known=rank is True)
            attempts.append((self.emit.all_of(rank, match.fits), match.names))
        return self._first_that_fits(attempts)

    def _first_that_fits(self, attempts: list[tuple[Any, Names]]) -> tuple[Any, Names]:
        names = attempts[-1][1]
        for fits, bound in reversed(attempts[:-1]):
            names = merged(self.emit, fits, bound, names)
        return self.emit.any_of(*(fits for fits, _ in attempts)), names

    def _options(self, tensor: Any, dtypes: Sequence[Any], device: Any) -> list[tuple[str, Any]]:
        self.emit.pin(tensor, dtype=len(dtypes) > 0, device=device is not None)
        found = []
        if dtypes:
            fits = self.emit.any_of(*(self._has_dtype(tensor, entry) for entry in dtypes))
            found.append(("dtype " + " or ".join(map(_text, dtypes)), fits))
        if device is not None:
            found.append(("device " + _text(device), self._is_on(tensor, device)))
        return found

    def _has_dtype(self, tensor: Any, entry: Any) -> Any:
        if isinstance(entry, Proxy):
            return tensor.dtype == entry
        if entry in ("floating", "complex"):
            return tensor.is_floating_point() if entry == "floating" else tensor.is_complex()
        # torch names integers of 1 to 7 bits, but computes nothing with them.
        dtypes = [d for d in torch_dtypes((entry,)) if not re.fullmatch(r"[iu][1-7]", TORCH_NAMES[d])]
        return self.emit.any_of(*(tensor.dtype == dtype for dtype in sorted(dtypes, key=str)))

    def _is_on(self, tensor: Any, device: Any) -> Any:
        if isinstance(device, Proxy):
            is_type = device.node.target is getattr and device.node.args[1] == "type"
            return (tensor.device.type if is_type else tensor.device) == device
        kind, _, index = str(device).partition(":")
        # A device without an index is number 0, and `get_device` gives -1 for it.
        numbered = not index or (
            tensor.get_device() == int(index) if int(index) else tensor.get_device() <= 0
        )
        return self.emit.all_of(tensor.device.type == kind, numbered)

    def _rules(
        self, tensor: Any, absent: Any, rules: Rules, origin: Origin, known: torch.dtype | None = None
    ) -> None:
        for expected, condition in value_rules.preconditions(self.emit, tensor, rules, known):
            self._expect(self.emit.any_of(absent, condition), origin, expected)
        for expected, mask in value_rules.masks(self.emit, tensor, rules, known):
            self.emit.require_all(mask, self._message(origin, "expected " + expected), unless=absent)

    def _match_options(self, value: Any, options: Mapping[str, Any], origin: tuple[Any, ...]) -> None:
        emit, where = self.emit, Origin(*origin)
        traced = {name: option for name, option in options.items() if _holds_a_proxy(option)}
        fixed = {name: option for name, option in options.items() if name not in (*traced, *Rules._fields)}
        if "rank" in fixed:
            fixed["shape"] = ranks_shape(fixed.pop("rank"))
        spec = parsed_spec(str(Spec(**fixed)))
        self._spec(value, [spec], None, {}, where)
        if not isinstance(value, Proxy):
            return
        tensor, absent = emit.tensor(value, spec.optional, self._message(where, "expected a tensor"))
        dtypes = [
            name
            for entry in _several(traced.get("dtype", ()))
            for name in ([entry] if isinstance(entry, Proxy) else parse_dtypes(entry))
        ]
        demands = self._options(tensor, dtypes, traced.get("device"))
        if "rank" in traced:
            emit.pin(tensor, rank=True)
            ranks = _several(traced["rank"])
            fits = emit.any_of(*(tensor.dim() == rank for rank in ranks))
            demands.append(("rank " + " or ".join(map(_text, ranks)), fits))
        for expected, condition in demands:
            self._expect(emit.any_of(absent, condition), where, expected)
        rules = {name: _nested(option) for name, option in options.items() if name in Rules._fields}
        if any(isinstance(option, tuple) and name in traced for name, option in rules.items()):
            raise NotLowerableError("its bounds are a list of traced values; stack them into one tensor")
        if rules:
            self._rules(tensor, absent, Rules(**rules), where)

    def _require(self, condition: Any, template: str, values: Sequence[Any], origin: tuple[Any, ...]) -> None:
        emit = self.emit
        shown = [f"<{_text(value)}>" if _holds_a_proxy(value) else value for value in values]
        message = self._message(Origin(*origin), filled(template, shown))
        is_metadata = isinstance(condition, Proxy) and condition.node in self._metadata
        if not isinstance(condition, Proxy):
            emit.require(bool(condition), message)
        elif condition.node.target in _GIVE_A_BOOL or (is_metadata and condition.node.target in _COMPARISONS):
            emit.require(condition, message)
        elif is_metadata:
            emit.require(emit.truth(condition), message)
        elif emit.target == "script":
            emit.require_all(emit.call(torch.as_tensor, condition), message)
        else:  # a tensor, or any other object
            is_tensor = emit.call(torch.is_tensor, condition)
            emit.require(emit.truth(emit.choose(is_tensor, True, condition)), message)
            emit.require_all(emit.choose(is_tensor, condition, emit.constant(True, torch.bool)), message)

    def _premises(
        self,
        anchor: Any,
        default_dtype: torch.dtype | None,
        state: Sequence[Any],
        clauses: Sequence[Any],
        origin: tuple[Any, ...],
    ) -> None:
        self._match(state, clauses, None, None)
        if default_dtype is not None:
            where = Origin(*origin)._replace(message=ADVICE)
            self._expect(self.emit.negated(self.emit.is_autocasting(state)), where, "no autocast")
            is_default = self.emit.call(torch.empty, [0]).dtype == default_dtype
            self._expect(is_default, where, f"the default dtype {TORCH_NAMES[default_dtype]}")

    def _has_type(self, value: Any, kind: str, origin: tuple[Any, ...]) -> None:
        if kind != NOT_NONE:
            self._pattern(value, "[...] optional" if kind.endswith("?") else "[...]", {}, Origin(*origin))
        else:
            self._expect(self.emit.negated(self.emit.is_none(value)), Origin(*origin), "a value, got None")


def _several(option: Any) -> Sequence[Any]:
    return option if isinstance(option, (tuple, list)) else (option,)


def _nested(option: Any) -> Any:
    return tuple(map(_nested, option)) if isinstance(option, (tuple, list)) else option


def _holds_a_proxy(option: Any) -> bool:
    return (
        any(map(_holds_a_proxy, option)) if isinstance(option, (tuple, list)) else isinstance(option, Proxy)
    )


def _text(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return ", ".join(map(_text, value))
    return expression_text(value.node) if isinstance(value, Proxy) else str(value)


def _shapes_text(spec: ParsedSpec, names: Names) -> str:
    """A size that was given, such as `{0}` for a traced entry of a tuple, shows as what it was."""

    def axis_text(text: str) -> str:
        return _text(names[text].size) if text.endswith("}") and text in names else text

    return " or ".join(sizes_text([axis_text(axis.text) for axis in shape.axes()]) for shape in spec.shapes)
