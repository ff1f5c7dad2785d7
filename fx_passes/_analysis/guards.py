"""Gives each kind of guard node a verdict."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from fx_passes._analysis.shape_match import UNSURE, Names, VariadicSizes, given_names
from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import is_size, is_symbolic
from fx_passes._analysis.sizes.facts import Dtypes, Kind, TensorFacts, leaves, mapped
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.spec_check import CATEGORY, DTYPE, GuardedValue, SpecChecker, Verdict
from fx_passes._graph.guards import arguments_of, names_mentioned
from tensorlike import Spec, SpecError
from tensorlike._internal import NOT_NONE, Origin, _nodes, filled, ranks_shape


class Scope:
    """The value of a `match` node."""

    def __init__(self, names: Names) -> None:
        self.names = names

    def size(self, name: str) -> Any:
        """What `bound` gives, or None if that is not known."""
        found = next(
            (self.names[key] for key in (name, "*" + name, "{" + name + "}") if key in self.names), None
        )
        return found.exact if isinstance(found, VariadicSizes) else None if found is UNSURE else found


class Guards:
    def __init__(self, judge: SpecChecker, symbols: Symbols, inputs: Collection[Node]) -> None:
        self._judge = judge
        self._symbols = symbols
        self._inputs = inputs
        self._passed: set[object] = set()

    def visit(
        self, node: Node, read: Callable[[Any], Any], token: Callable[[Any], object]
    ) -> tuple[Any, Verdict]:
        """The node's value and its verdict. `read` and `token` give the value and the key of an argument."""
        visitors: dict[object, Callable[..., Any]] = {
            _nodes.match: self._match,
            _nodes.match_options: self._match_options,
            _nodes.require: self._require,
            _nodes.has_type: self._has_type,
        }
        if node.target not in visitors:
            return None, Verdict(is_open=True)
        arguments = {name: read(value) for name, value in arguments_of(node).items() if name != "assumed"}
        verdict = Verdict()
        value = visitors[node.target](node, verdict, **arguments)
        # The same question about the same values has the same answer, whatever we make of it.
        asked = {
            k: part for k, part in arguments_of(node).items() if k not in ("origin", "template", "assumed")
        }
        if node.target is _nodes.match:
            asked["clauses"] = [clause[0] for clause in asked["clauses"]]
        elif node.target is _nodes.require:
            del asked["values"]
        question = (node.target, token(asked))
        if question in self._passed and not verdict.problems:
            return value, Verdict(is_repeat=True)
        self._passed.add(question)
        return value, verdict

    def _subject(self, value: Any, source: Any, origin: Any, guard: Node, clause: int | None) -> GuardedValue:
        node = source if isinstance(source, Node) else None
        return GuardedValue(value, Origin(*origin), node, guard, clause, node in self._inputs)

    def _match(self, node: Node, verdict: Verdict, values: Any, clauses: Any, scope: Any, sizes: Any) -> Any:
        given = given_names(sizes or {})
        mentioned = [name for clause in clauses for name in names_mentioned(clause[0])]
        is_sure = scope is None or isinstance(scope, Scope)
        inherited = {key: UNSURE for name in mentioned for key in (name, "*" + name)}
        names = {**(scope.names if isinstance(scope, Scope) else {} if is_sure else inherited), **given}
        verdict.is_open = UNSURE in given.values()
        sources = arguments_of(node)["values"]
        for index, (value, source, clause) in enumerate(zip(values, sources, clauses, strict=True)):
            subject = self._subject(value, source, clause[1:], node, index)
            names = self._judge.pattern(subject, clause[0], names, verdict)
        return Scope(names) if is_sure else TensorFacts()

    def _match_options(self, node: Node, verdict: Verdict, value: Any, options: Any, origin: Any) -> None:
        options = dict(options)
        if isinstance(value, TensorFacts) and options.get("dtype") is value.dtypes:
            del options["dtype"]
            verdict.reads |= {DTYPE, CATEGORY}
        options = mapped(options, lambda part: (part.only or part) if isinstance(part, Dtypes) else part)
        constant = {
            name: option
            for name, option in options.items()
            if name in ("rank", "dtype", "optional")
            and all(isinstance(part, (int, str, torch.dtype)) for part in leaves(option))
        }
        verdict.is_open = len(constant) < len(options)
        try:
            shape = ranks_shape(constant.pop("rank")) if "rank" in constant else None
            text = str(Spec(shape, **constant))
        except SpecError:  # which the guard will raise too
            verdict.is_open = True
        else:
            self._judge.pattern(self._subject(value, node.args[0], origin, node, None), text, {}, verdict)

    def _require(
        self, node: Node, verdict: Verdict, condition: Any, template: str, values: Any, origin: Any
    ) -> None:
        condition = sympy.Ne(condition, 0) if is_size(condition) else condition
        if type(condition) is not bool and not is_symbolic(condition):
            verdict.is_open = True
            return
        shown = [
            value if isinstance(value, (int, float, str)) else self._symbols.inferred(value)
            for value in values
        ]
        if not self._judge.require([condition], verdict):
            verdict.problems.append((Origin(*origin), filled(template, shown)))

    def _has_type(self, node: Node, verdict: Verdict, value: Any, kind: str, origin: Any) -> None:
        wanted = Kind.NOT_NONE if kind == NOT_NONE else Kind.TENSOR
        admits_none = kind.endswith("?")
        if isinstance(value, TensorFacts):
            verdict.is_open = value.kind < wanted
            if not admits_none or value.kind >= Kind.NOT_NONE:
                value.kind = max(value.kind, wanted)
        elif not (admits_none if value is None else wanted is Kind.NOT_NONE):
            expected = "a value" if wanted is Kind.NOT_NONE else "a tensor"
            got = str(self._symbols.inferred(value)) or "None"
            verdict.problems.append((Origin(*origin), f"expected {expected}, got {got}"))
