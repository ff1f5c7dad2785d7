"""The matcher and its generated fast paths, against a reference that is too naive to be wrong."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError
from tensorlike._base.origin import Origin
from tensorlike._match.fast import FastCheck, generate
from tensorlike._match.matcher import match_value
from tensorlike._spec.spec import parsed_spec

SINGLE = ["a", "b", "_", "0", "1", "2", "#a", "#2", "a+1", "2*b"]
VARIADIC = ["...", "*v", "*w"]
DTYPES = {None: {"f32", "f64", "i64"}, "f32": {"f32"}, "floating": {"f32", "f64"}}
TORCH = {"f32": torch.float32, "f64": torch.float64, "i64": torch.int64}


@st.composite
def shapes(draw):
    tokens = draw(st.lists(st.sampled_from(SINGLE), max_size=3))
    if draw(st.booleans()):
        tokens.insert(draw(st.integers(0, len(tokens))), draw(st.sampled_from(VARIADIC)))
    return tokens


@st.composite
def checks(draw):
    """Alternatives, a dtype, and a tensor whose rank suits one of the alternatives more often than not."""
    alternatives = draw(st.lists(shapes(), min_size=1, max_size=2))
    rank = max(0, len(draw(st.sampled_from(alternatives))) + draw(st.sampled_from([0, 0, 0, 0, -1, 1])))
    sizes = draw(st.tuples(*[st.sampled_from([2, 2, 1, 1, 0, 3])] * rank))
    return alternatives, draw(st.sampled_from([None, *DTYPES])), sizes, draw(st.sampled_from(list(TORCH)))


def naive_shape(tokens, sizes, names):
    """The names afterwards, or None. Raises KeyError if arithmetic needs a name that nothing has bound."""
    spread = [index for index, token in enumerate(tokens) if token in VARIADIC]
    if len(sizes) < len(tokens) - 1 if spread else len(sizes) != len(tokens):
        return None
    if spread:
        start, stop = spread[0], spread[0] + len(sizes) - len(tokens) + 1
        sizes = (*sizes[:start], sizes[start:stop], *sizes[stop:])
    names, pairs = dict(names), list(zip(tokens, sizes, strict=True))
    pairs = [(token.lstrip("#"), size) for token, size in pairs if not (token[0] == "#" and size == 1)]
    fits = [names.setdefault(token, size) == size for token, size in pairs if token in ("a", "b", "*v", "*w")]
    fits += [size == int(token) for token, size in pairs if token.isdigit()]
    fits += [size == names["a"] + 1 for token, size in pairs if token == "a+1"]
    fits += [size == 2 * names["b"] for token, size in pairs if token == "2*b"]
    return names if all(fits) else None


def naive(sequence):
    names = {}
    for alternatives, dtype, sizes, actual in sequence:
        try:
            attempts = (naive_shape(tokens, sizes, names) for tokens in alternatives)
            names = next((attempt for attempt in attempts if attempt is not None), None)
        except KeyError:
            return SpecError
        if names is None or actual not in DTYPES[dtype]:
            return GuardError
    return names


def sizes_in(scope):
    return {name: binding[0] for name, binding in scope.items()}


def outcome(run):
    try:
        return run()
    except (GuardError, SpecError) as error:
        return type(error)


@settings(max_examples=800)
@given(st.lists(checks(), min_size=1, max_size=3))
def test_shapes_and_dtypes(sequence):
    expected = naive(sequence)
    specs = [Spec(" | ".join(map(" ".join, shapes)), dtype=dtype) for shapes, dtype, _, _ in sequence]
    tensors = [torch.empty(sizes, dtype=TORCH[dtype]) for _, _, sizes, dtype in sequence]

    def general():
        scope = {}
        for spec, tensor in zip(specs, tensors, strict=True):
            scope = match_value(tensor, parsed_spec(str(spec)), scope, Origin())
        return sizes_in(scope)

    def public():
        dims = tl.Dims()
        for spec, tensor in zip(specs, tensors, strict=True):
            dims.check(tensor, spec)
        return {name: dims[name] for name in (expected if isinstance(expected, dict) else ())}

    assert outcome(general) == outcome(public) == expected
    entries = [FastCheck(f"v{index}", parsed_spec(str(spec))) for index, spec in enumerate(specs)]
    scope = generate([entry.value for entry in entries], entries, binds=True)(*tensors)
    if scope is not None:
        assert sizes_in(scope) == expected
    elif all(len(shapes) == 1 for shapes, *_ in sequence):
        assert not isinstance(expected, dict), "the fast path missed a plain case"


@settings(max_examples=400)
@given(shapes(), st.lists(st.integers(0, 2), max_size=3))
def test_text_and_tuple_shapes_agree(tokens, sizes):
    expected = naive([([tokens], None, tuple(sizes), "f32")])
    x = torch.empty(sizes)
    for shape in (" ".join(tokens), tuple(int(token) if token.isdigit() else token for token in tokens)):
        assert outcome(lambda shape=shape: tl.assert_shape(x, shape)) is (
            x if isinstance(expected, dict) else expected
        )


@settings(max_examples=300)
@given(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=2, max_size=4))
def test_broadcasting_is_torchs(all_sizes):
    tensors = [torch.empty(sizes) for sizes in all_sizes]
    try:
        torch.broadcast_tensors(*tensors)
        expected = None
    except RuntimeError:
        expected = GuardError
    assert outcome(lambda: tl.assert_broadcastable(*tensors)) is expected


NUMBERS = [-300, -1, -0.5, 0, 0.5, 1, 2, 255, 256]
bounds = st.none() | st.sampled_from([*NUMBERS, math.inf, -math.inf])
members = st.none() | st.lists(st.sampled_from(NUMBERS), max_size=3)
RULES = {
    "low": lambda value, bound: value >= bound,
    "high": lambda value, bound: value <= bound,
    "above": lambda value, bound: value > bound,
    "below": lambda value, bound: value < bound,
    "one_of": lambda value, listed: value in listed,
    "none_of": lambda value, listed: value not in listed,
    "finite": lambda value, _: math.isfinite(value),
}


@settings(max_examples=1000)
@given(
    st.lists(st.sampled_from([*NUMBERS, math.inf, -math.inf, math.nan]), max_size=3),
    st.sampled_from([torch.float16, torch.float64, torch.int8, torch.uint8, torch.uint64, torch.bool]),
    st.lists(st.sampled_from(list(RULES)), min_size=1, max_size=2, unique=True),
    st.data(),
)
def test_value_rules(numbers, dtype, names, data):
    if not dtype.is_floating_point:
        numbers = [int(number) for number in numbers if math.isfinite(number)]
    x = torch.tensor(numbers, dtype=torch.float64 if dtype.is_floating_point else torch.int64).to(dtype)
    drawn = {name: name == "finite" or data.draw(members if "_of" in name else bounds) for name in names}
    rules = {name: value for name, value in drawn.items() if value is not None}
    if rules.get("low", -math.inf) > rules.get("high", math.inf):
        return
    holds = all(RULES[name](value, rule) for name, rule in rules.items() for value in x.tolist())
    spec = Spec(**rules)
    assert outcome(lambda: tl.assert_matches(x, spec)) is (x if holds else GuardError)
    assert outcome(lambda: match_value(x, parsed_spec(str(spec)), {}, Origin())) == (
        {} if holds else GuardError
    )
