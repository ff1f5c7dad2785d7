"""What the annotations of one function demand, and how a call is held to that."""

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping, Set
from types import FunctionType
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from typing_extensions import Unpack, get_overloads

from tensorlike._base.bytecode import names_in
from tensorlike._base.errors import SpecError
from tensorlike._base.origin import Origin
from tensorlike._base.signatures import annotations_of, signature_of
from tensorlike._base.sites import Site
from tensorlike._base.torch_private import compile_time, inline_only, with_all_arguments_positional
from tensorlike._guards.annotations.hints import Hint
from tensorlike._guards.annotations.namespaces import HintNamespace, Locals, named_locals, type_parameters
from tensorlike._guards.annotations.reader import (
    PatternReader,
    braced_names,
    has_named_index,
    optional,
    record_key,
)
from tensorlike._guards.checked.streams import admitted
from tensorlike._guards.dims import Dims, bindings_of, dims_of, thread
from tensorlike._match import patterns as tags
from tensorlike._match.fast import FastCheck, generate, never
from tensorlike._match.matcher import Scope
from tensorlike._match.patterns import Pattern, braced_value, has_specs, subpatterns, with_subpatterns
from tensorlike._match.recall import Scopes, with_memory
from tensorlike._spec.spec import parsed_spec

RESULT = "return"
# Kinds of parameter by name, because dynamo would make their numbers symbolic.
VAR_POSITIONAL, KEYWORD_ONLY, VAR_KEYWORD = "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD"


class _CallDemands(NamedTuple):
    """The patterns of a call. Dynamo takes it as a constant, so that line numbers do not turn symbolic."""

    patterns: tuple[tuple[str, Pattern, Origin], ...]  # by argument; a constant can hold no dict
    parameters: tuple[tuple[str, str], ...]  # each name and its kind
    braced: tuple[tuple[str, str], ...]  # each `{...}`, and the argument that it starts with


class Contract:
    """What the annotations of one function demand. Names that do not exist yet are read at the first call."""

    def __init__(self, function: FunctionType, locals_: Locals) -> None:
        self.function = function
        self.signature: inspect.Signature = signature_of(function)
        self._inner: FunctionType = inspect.unwrap(function)
        code, name = self._inner.__code__, function.__qualname__.rpartition("<locals>.")[2]
        self._site = Site(code.co_filename, code.co_firstlineno, name)
        named = named_locals([annotations_of(f) for f in (self._inner, *self._overloads())], locals_)
        self._locals: Locals = {**named, **type_parameters(getattr(self._inner, "__type_params__", ()))}
        # A method's quoted annotations may name the type parameters of its class.
        self._spare: Locals = type_parameters(locals_.get("__type_params__"))
        self._asks_for_dims: bool = not {"current", "assert_index"}.isdisjoint(names_in(code))
        self._record_classes: dict[str, dict[object, type[object]]] = {}
        self._read: _CallDemands | None = None
        # Not a method, since older dynamo passes only constants to a function that it runs while compiling.
        self._demands: Callable[[], _CallDemands] = compile_time()(
            lambda: self._read or self._resolve(final=True)
        )
        self.bind: Callable[..., Scope | None] = never
        self.accepts: Callable[..., object] = never
        # The arguments that the wrapper holds against the usual ones in `memory`, if it can know them now.
        self.memory: Scopes = Scopes()
        self.remembered: list[str] = []
        with contextlib.suppress(NameError):
            self._resolve(final=False)

    def patterns(self) -> dict[str, Pattern]:
        """The pattern of each checked argument, and of the result under RESULT."""
        return {name: pattern for name, pattern, _ in self._demands().patterns}

    def record_class(self, argument: str, fields: Pattern) -> type[object] | None:
        """The class behind a FIELDS pattern of an argument; None if it declares no fields, as a Protocol."""
        return self._record_classes[argument].get(record_key(fields))

    @inline_only
    def braced_sizes(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """The value of each `{...}` in the annotations that starts with one of the `arguments`."""
        braced = [name for name, first in self._demands().braced if first in arguments]
        return {name: braced_value(name, None, arguments) for name in braced}

    def _resolve(self, final: bool) -> _CallDemands:
        reader = PatternReader(HintNamespace(self._inner.__globals__, self._locals, self._spare), final)
        patterns = self._read_patterns(reader)
        self._refuse_lost_specs(patterns.keys(), reader)
        for pattern in patterns.values():
            refuse_inner_streams(pattern, self._site.function, is_outermost=True)
        # Indices and the items of an iterable come last, so that they see the names of all other arguments.
        late = {name for name in patterns if name == RESULT or _has_tag(patterns[name], tags.ITERABLE)}
        order = sorted(
            patterns, key=lambda name: (name in late, name not in late and has_named_index(patterns[name]))
        )
        patterns = _sharing_a_lone_record({name: patterns[name] for name in order})
        braced = {name: re.split(r"[{.}]", name)[1] for name in braced_names((tags.ALL, *patterns.values()))}
        for name, first in braced.items():
            if first not in self.signature.parameters:
                raise SpecError(f"{name} does not start with an argument of {self._site.function}")
        self._generate(patterns, braced, final)
        labels = {name: "result" if name == RESULT else name for name in patterns}
        places = tuple((name, patterns[name], Origin.at(self._site, labels[name])) for name in patterns)
        kinds = tuple((name, parameter.kind.name) for name, parameter in self.signature.parameters.items())
        self._read = _CallDemands(places, kinds, tuple(braced.items()))
        return self._read

    def _read_patterns(self, reader: PatternReader) -> dict[str, Pattern]:
        patterns = {}
        for name, parameter in self.signature.parameters.items():
            hint = reader.hint(parameter.annotation)
            if parameter.kind.name in (VAR_POSITIONAL, VAR_KEYWORD):
                hint = _gathered(hint, parameter.kind.name, reader)
            reader.record_classes = self._record_classes[name] = {}  # two arguments may look alike
            pattern = reader.pattern(hint)
            if pattern is not None:
                patterns[name] = optional(pattern) if parameter.default is None else pattern
        result = reader.pattern(reader.hint(self.signature.return_annotation))
        return patterns if result is None else {**patterns, RESULT: result}

    def _overloads(self) -> list[FunctionType]:
        found = (inspect.unwrap(getattr(f, "__func__", f)) for f in get_overloads(self._inner))
        others = [function for function in found if function is not self._inner]
        return [f if (contract := contract_of(f)) is None else contract.function for f in others]

    def _refuse_lost_specs(self, checked: Set[str], reader: PatternReader) -> None:
        """Python never runs an overload, and only a type checker can tell which of them a call means."""
        for name, annotation in (item for f in self._overloads() for item in annotations_of(f).items()):
            is_starred = name != RESULT and name not in self.signature.parameters
            is_covered = name in checked or (is_starred and bool(checked - {RESULT}))
            if not is_covered and reader.has_written_spec([annotation]):
                raise SpecError(
                    f"only an overload of {self._site.function} has a Spec for {name!r}, and @checked reads "
                    "the implementation; annotate that too, with the union of what the overloads say"
                )

    def _generate(self, patterns: dict[str, Pattern], braced: dict[str, str], is_late: bool) -> None:
        """Makes the fast paths: `bind` for the arguments, and `accepts` for the result."""
        variables = {name: f"a{index}" for index, name in enumerate(self.signature.parameters)}
        specs = {name: parsed_spec(pattern) for name, pattern in patterns.items() if isinstance(pattern, str)}
        arguments = [name for name in patterns if name != RESULT]
        if all(name in specs for name in arguments):
            entries = [FastCheck(variables[name], specs[name], name) for name in arguments]
            givens = {name: name[1:-1].replace(first, variables[first], 1) for name, first in braced.items()}
            parameters = list(variables.values())
            fast = generate(parameters, entries, binds=True, givens=givens)
            self.remembered = [] if is_late or givens else arguments
            self.bind = with_memory(
                fast, parameters, entries, givens, self.memory if self.remembered else None
            )
        if RESULT in specs:
            self.accepts = generate(("scope", "result"), [FastCheck("result", specs[RESULT])], scoped=True)

    def call(self, values: tuple[object, ...]) -> object:
        """The general path, for when the generated one is not sure."""
        dims = Dims()
        return self.finish(dims, self.start(values, dims))

    def start(self, values: tuple[object, ...], dims: Dims) -> object:
        """Checks the arguments and calls the function."""
        arguments = {name: value for (name, _), value in zip(self._demands().parameters, values, strict=True)}
        bindings_of(dims).give(self.braced_sizes(arguments))
        for name, pattern, origin in self._demands().patterns:
            if name != RESULT:
                arguments[name] = admitted(arguments[name], pattern, origin, dims)
        values = tuple(arguments.values())
        if not self.needs_current_dims():
            return self._run(values)
        thread.calls.append(dims)
        try:
            return self._run(values)
        finally:
            thread.calls.pop()

    @inline_only
    def needs_current_dims(self) -> bool:
        """Compiled code may not change outside state inside a checkpoint, so it does so only if it must."""
        return not is_dynamo_compiling() or self._asks_for_dims or len(thread.calls) > 0

    def _run(self, values: tuple[Any, ...]) -> object:
        args: list[object] = []
        kwargs: dict[str, object] = {}
        for (name, kind), value in zip(self._demands().parameters, values, strict=True):
            if kind in (VAR_POSITIONAL, VAR_KEYWORD) and isinstance(value, Proxy):
                return self._run_as_root(values)
            if kind == VAR_POSITIONAL:
                args.extend(value)
            elif kind == VAR_KEYWORD:
                kwargs.update(value)
            elif kind == KEYWORD_ONLY:
                kwargs[name] = value
            else:
                args.append(value)
        return self.function(*args, **kwargs)

    def _run_as_root(self, values: tuple[object, ...]) -> object:
        """One Proxy stands for all of `*args` or `**kwargs`, which a code object lists last."""
        starred = [kind in (VAR_POSITIONAL, VAR_KEYWORD) for _, kind in self._demands().parameters]
        order = sorted(range(len(values)), key=lambda index: starred[index])
        return with_all_arguments_positional(self.function, len(values))(*(values[index] for index in order))

    @inline_only
    def finish(self, call: "Scope | Dims", result: object) -> object:
        """Checks the result, and returns what the caller is to get."""
        for name, pattern, origin in self._demands().patterns:
            if name == RESULT:
                return admitted(result, pattern, origin, dims_of(call))
        return result


inline_only(Contract.call, callees_too=False)
inline_only(Contract.start, callees_too=False)
inline_only(Contract._run, callees_too=False)


def _gathered(hint: Hint, kind: str, reader: PatternReader) -> Hint:
    """The type of all of `*args` or `**kwargs`."""
    inner = reader.layers(hint)[-1]
    if inner.origin is Unpack:
        return inner.arguments[0]
    return Hint(tuple, (hint, Hint(...))) if kind == VAR_POSITIONAL else Hint(dict, (Hint(str), hint))


def _has_tag(pattern: Pattern, tag: str) -> bool:
    return pattern[0] == tag or any(_has_tag(part, tag) for part in subpatterns(pattern))


def refuse_inner_streams(pattern: Pattern, owner: str, is_outermost: bool) -> None:
    """An iterator is checked by a stand-in, which cannot be put inside the user's container."""
    if pattern[0] == tags.STREAM and not is_outermost:
        raise SpecError(
            f"{owner}: @checked follows an iterator that is an argument or a result by itself, but "
            "not inside a container or a record; write a plain Tensor there, "
            "and guard the items where they are used"
        )
    for part in subpatterns(pattern):
        refuse_inner_streams(part, owner, is_outermost and pattern[0] in (tags.OPTIONAL, tags.EITHER))


def _sharing_a_lone_record(patterns: dict[str, Pattern]) -> dict[str, Pattern]:
    """Lets a record share the call's names if it is the only one; two batches may differ in size."""

    def count(pattern: Pattern) -> int:
        is_record = pattern[0] == tags.OWN_NAMES
        return int(has_specs(pattern)) if is_record else sum(map(count, subpatterns(pattern)))

    def shared(pattern: Pattern) -> Pattern:
        if pattern[0] in (tags.OPTIONAL, tags.EITHER, tags.ALL):
            return with_subpatterns(tuple(pattern), shared)
        return subpatterns(pattern)[0] if pattern[0] == tags.OWN_NAMES and len(pattern) == 2 else pattern

    lone = sum(map(count, patterns.values())) == 1
    return {name: shared(pattern) for name, pattern in patterns.items()} if lone else patterns


def contract_of(function: object) -> Contract | None:
    """The contract behind a `@checked` function or method."""
    contract: Contract | None = getattr(function, "_tensorlike_contract", None)
    return contract
