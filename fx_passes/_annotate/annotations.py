"""Decides what each parameter and the result of a function are to be annotated with."""

import ast
import builtins
import copy
import json
import re
import typing
from collections.abc import Callable, Hashable, Iterable, Set
from typing import NamedTuple, TypeAlias

from fx_passes._annotate.instrumenting import Function, parameters_of
from fx_passes._annotate.naming import SeenTensor, shape_texts
from fx_passes._annotate.watching import (
    ARRAY,
    OTHER,
    PROXY,
    RESULT,
    TENSOR,
    Call,
    Sighting,
    merged,
    sighting_of,
)
from tensorlike import Spec, SpecError

Spell: TypeAlias = Callable[[str], str]  # how the file can write a dotted name; asking may add an import
_Seen: TypeAlias = dict[int, Sighting]  # by the number of the call
_Path: TypeAlias = tuple[str | int, ...]

_ARRAYS: dict[str, str] = {"Tensor": TENSOR, "ndarray": ARRAY, "NDArray": ARRAY}
_ARRAYS |= dict.fromkeys(("FloatTensor", "LongTensor", "IntTensor", "BoolTensor"), TENSOR)
_CONTAINERS = ("list", "List", "Sequence", "dict", "Dict", "Mapping", "tuple", "Tuple")
_NUMPY_SCALARS = ("float32", "float64", "int64", "uint8", "bool_")
_PLAIN_WORDS: set[str] = {*vars(builtins), *typing.__all__, *_ARRAYS, *_NUMPY_SCALARS} - {"Annotated"}
_CONTAINER_TEXTS = {"list": "list[{}]", "dict": "dict[str, {}]", "tuple...": "tuple[{}, ...]"}


class Change(NamedTuple):
    """Text that replaces part of an annotation, or becomes the annotation of a parameter or a function."""

    node: ast.expr | ast.arg | Function
    text: str


class FunctionAnnotator:
    """Goes through the annotations twice: to find the tensors, and to write them once they have shapes."""

    def __init__(self, function: Function, calls: Iterable[Call], batches: Set[int], known: Set[str]) -> None:
        """`known` has the names that the file binds before the function."""
        self.function = function
        self._known = known
        every = sorted(calls)
        real = [call for call in every if all(sighting[0] != PROXY for _, sighting in call[0])]
        self.is_stock_traced: bool = len(real) < len(every)
        self._calls: list[dict[str, Sighting]] = [dict(call[0]) for call in real]
        self._tensors: dict[Hashable, SeenTensor] = {}
        self._shapes: dict[Hashable, str] = {}
        self._spell: Spell = str
        if not self._may_have_specs():
            self.changes(str)
        numbers = [dict(call[1]) for call in real]
        self._shapes = shape_texts(self._tensors, numbers, batches, function.name == "forward")
        for path in self._shapes if self._selects_rows() else ():
            if isinstance(path, tuple) and path[0] == RESULT:
                self._shapes[path] = re.sub(r"^[^*| ]+", "_", self._shapes[path])

    def _selects_rows(self) -> bool:
        """Whether the length of its result may depend on values, whatever it was in the tests."""
        masks = {name for call in self._calls for name, sighting in call.items() if sighting[1] == "bool"}
        for node in ast.walk(self.function):
            match node:
                case ast.Attribute(_, "nonzero" | "argwhere" | "unique" | "masked_select"):
                    return True
                case ast.Subscript(_, ast.Compare(), ast.Load()):
                    return True
                case ast.Subscript(_, ast.Name(name) | ast.UnaryOp(_, ast.Name(name)), ast.Load()) if (
                    name in masks
                ):
                    return True
        return False

    def _may_have_specs(self) -> bool:
        """Whether a tensor has an annotation that may name sizes, with which new names could clash."""
        written = {each.arg: each.annotation for each in parameters_of(self.function)}
        for name, annotation in {**written, RESULT: self.function.returns}.items():
            words = set(re.findall(r"\w+\b(?!\.)", ast.unparse(annotation) if annotation else ""))
            if words - _PLAIN_WORDS and any(map(_has_array, self._seen(name).values())):
                return True
        return False

    @property
    def has_tensors(self) -> bool:
        return bool(self._tensors)

    @property
    def saw_one_shape(self) -> bool:
        seen = [set(tensor.shapes.values()) for tensor in self._tensors.values()]
        has_number = any(text[:1].isdecimal() for text in self._shapes.values())
        return has_number and all(len(shapes) == 1 for shapes in seen)

    def changes(self, spell: Spell) -> list[Change]:
        self._spell = spell
        taken, found = self.function.args, []
        positional = [*taken.posonlyargs, *taken.args]
        defaults = dict(zip(positional[::-1], taken.defaults[::-1], strict=False))
        defaults |= {
            each: value for each, value in zip(taken.kwonlyargs, taken.kw_defaults, strict=True) if value
        }
        for parameter in parameters_of(self.function):
            seen = self._seen(parameter.arg)
            if parameter is taken.vararg:
                seen = _items(seen) or {}
            elif isinstance(default := defaults.get(parameter), ast.Constant):  # no test may have used it
                seen[-1] = sighting_of(default.value)
            if parameter.annotation is not None:
                found += self._refined(parameter.annotation, seen, (parameter.arg,))
            elif parameter.arg not in ("self", "cls"):
                # `tensorlike check` needs the type of a number too, unless a default shows it.
                text = self._written(seen, (parameter.arg,), plain_too=parameter not in defaults)
                found += [Change(parameter, text)] if text else []
        if (returns := self.function.returns) is not None:
            return found + self._refined(returns, self._seen(RESULT), (RESULT,))
        text = self._written(self._seen(RESULT), (RESULT,), plain_too=False)
        return [*found, Change(self.function, text)] if text else found

    def _seen(self, name: str) -> _Seen:
        return {number: call[name] for number, call in enumerate(self._calls) if name in call}

    def _written(self, seen: _Seen, path: _Path, plain_too: bool) -> str | None:
        """A whole annotation for these values; None if they cannot be described."""
        kinds = {sighting[0] for sighting in seen.values()}
        classes = {sighting[1] for sighting in seen.values()}
        if kinds == {OTHER} and plain_too and len(classes) == 1 and classes <= self._known:
            return classes.pop()  # a config, from which `tensorlike check` can build the model
        if OTHER in kinds or kinds <= {"None"} or not (plain_too or any(map(_has_array, seen.values()))):
            return None
        kinds -= {"int"} if "float" in kinds and not kinds & {TENSOR, ARRAY} else set()
        members = []
        for kind in sorted(kinds, key=lambda kind: (kind not in (TENSOR, ARRAY), kind == "None", kind)):
            some = {number: sighting for number, sighting in seen.items() if sighting[0] == kind}
            if kind in (TENSOR, ARRAY):
                members.append(self._annotated(self._spell(kind), some, (*path, kind)))
            elif kind == "tuple" and (columns := _columns(some)) and _has_array(next(iter(some.values()))):
                texts = [
                    self._written(column, (*path, i), plain_too=True) for i, column in enumerate(columns)
                ]
                members.append(f"tuple[{', '.join(text or self._spell('typing.Any') for text in texts)}]")
            elif kind == "tuple" or kind in _CONTAINER_TEXTS:
                items = _items(some)
                if not items:
                    return None
                text = self._annotated(self._spell(TENSOR), items, (*path, kind))
                members.append(_CONTAINER_TEXTS.get(kind, "tuple[{}, ...]").format(text))
            else:
                members.append(kind)
        return " | ".join(members)

    def _refined(self, node: ast.expr, seen: _Seen, path: _Path) -> list[Change]:
        """Puts a Spec on each bare tensor in an annotation that exists."""
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return self._refined_quote(node, node.value, seen, path)
        name = ast.unparse(node.value if isinstance(node, ast.Subscript) else node).rpartition(".")[2]
        if name in _ARRAYS and not isinstance(node, ast.BinOp):
            # A Spec would reject whatever else was passed in spite of the annotation.
            some = {number: sighting for number, sighting in seen.items() if number >= 0}
            fits = some and all(sighting[0] == _ARRAYS[name] for sighting in some.values())
            return [Change(node, self._annotated(ast.unparse(node), some, (*path, name)))] if fits else []
        parts = _parts(node)
        if isinstance(node, ast.BinOp) or name in ("Optional", "Union"):
            return self._refined_union(parts, seen, path)
        if name not in _CONTAINERS or not parts:
            return []
        seen = {number: sighting for number, sighting in seen.items() if number >= 0}
        is_open = ast.unparse(parts[-1]) == "..."
        if name.lower() == "tuple" and not is_open:
            columns = _columns(seen)
            pairs = enumerate(zip(parts, columns, strict=True)) if len(columns) == len(parts) else ()
            return [change for i, (part, each) in pairs for change in self._refined(part, each, (*path, i))]
        return self._refined(parts[0 if is_open else -1], _items(seen) or {}, (*path, "items"))

    def _refined_union(self, members: list[ast.expr], seen: _Seen, path: _Path) -> list[Change]:
        """Each member gets the values that no other member names."""
        found = []
        for index, member in enumerate(members):
            others = {ast.unparse(each).rpartition(".")[2] for each in members if each is not member}
            theirs = {"None", *others, *(_ARRAYS.get(other) for other in others)}
            some = {number: sighting for number, sighting in seen.items() if sighting[0] not in theirs}
            found += self._refined(member, some, (*path, index))
        return found

    def _refined_quote(self, node: ast.expr, text: str, seen: _Seen, path: _Path) -> list[Change]:
        try:
            inner = ast.parse(text, mode="eval")
        except SyntaxError:
            return []
        texts = {id(change.node): change.text for change in self._refined(inner.body, seen, path)}
        # A copy in which each changed node is its new text.
        changed = copy.deepcopy(inner, {key: ast.Name(new) for key, new in texts.items()})
        return [Change(node, repr(ast.unparse(changed)))] if texts else []

    def _annotated(self, base: str, seen: _Seen, path: _Path) -> str:
        self._tensors[path] = SeenTensor(
            {number: each[2] for number, each in seen.items()}, path[0] == RESULT
        )
        dtype = _dtype_text({name for each in seen.values() for name in each[1].split("|")})
        arguments = json.dumps(self._shapes.get(path, ""), ensure_ascii=False) + (
            dtype and f', dtype="{dtype}"'
        )
        return f"{self._spell('typing.Annotated')}[{base}, {self._spell('tensorlike.Spec')}({arguments})]"


def batch_sizes(functions: Iterable[Iterable[Call]]) -> set[int]:
    """The sizes that the first axis of some argument moved between, in all the calls of a run."""
    found: set[int] = set()
    for calls in functions:
        sizes: dict[tuple[str, int], set[int]] = {}
        for name, sighting in (argument for call in calls for argument in call[0]):
            shape = sighting[2]
            if len(shape) > 1 and name != RESULT:
                sizes.setdefault((name, len(shape)), set()).add(shape[0])
        found.update(size for each in sizes.values() if len(each) > 1 for size in each)
    return found - {1}


def _parts(node: ast.expr) -> list[ast.expr]:
    """The members of `a | b | c`, or the arguments of a subscript."""
    if isinstance(node, ast.BinOp):
        return [*(_parts(node.left) if isinstance(node.left, ast.BinOp) else [node.left]), node.right]
    if isinstance(node, ast.Subscript):
        return list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
    return []


def _has_array(sighting: Sighting) -> bool:
    return sighting[0] in (TENSOR, ARRAY) or any(map(_has_array, sighting[3]))


def _columns(seen: _Seen) -> list[_Seen]:
    """The values at each position, if all are tuples of one length."""
    forms = {(sighting[0], len(sighting[3])) for sighting in seen.values()}
    kind, length = forms.pop() if len(forms) == 1 else ("", 0)
    return [{number: each[3][i] for number, each in seen.items()} for i in range(length * (kind == "tuple"))]


def _items(seen: _Seen) -> _Seen | None:
    """The one tensor that stands for the items of each container that has any."""
    containers = {
        n: merged("tuple...", [*each[3]]) if each[0] == "tuple" else each for n, each in seen.items()
    }
    if not all(each[0] in _CONTAINER_TEXTS for each in containers.values()):
        return None
    return {number: each[3][0] for number, each in containers.items() if each[3]}


def _dtype_text(names: set[str]) -> str:
    """Any float will do where a test used one width, whereas an index needs its very dtype."""
    text = "|".join(sorted({"floating" if "float" in name else name for name in names}))
    try:
        Spec(dtype=text)
    except SpecError:
        return ""
    return text
