"""Generated functions."""

import inspect

import pytest

from tensorlike._base.codegen import CodeWriter, with_signature


def lookup(table):
    writer = CodeWriter()
    with writer.block("if key is not None:"):
        writer.reject("key < 0")
    return writer.function("get", ["key"], f"{writer.constant(table)}[key]", "<tensorlike test>", [KeyError])


def test_a_written_function_rejects_and_catches_only_what_it_was_told_to():
    get = lookup({None: "none", -1: "negative", 1: "one"})
    assert [get(None), get(-1), get(1), get(2)] == ["none", None, "one", None]
    with pytest.raises(TypeError):
        get("text")


def test_functions_of_the_same_source_keep_their_own_constants_and_code():
    first, second = lookup({1: "a"}), lookup({1: "b"})
    assert (first(1), second(1)) == ("a", "b")
    assert first.__code__ is not second.__code__


@pytest.mark.parametrize("globals_", [None, {}], ids=["values as globals", "values in a closure"])
def test_a_wrapper_has_the_very_signature(globals_):
    def function(a, /, b=2, *rest, c, d=4, **more):
        return a, b, rest, c, d, more

    signature = inspect.signature(function)
    template = "def wrapper{signature}:\n    return ({names}), inner({call})"
    parameters = list(signature.parameters.values())
    wrapper = with_signature(template, parameters, "<tensorlike test>", {"inner": function}, globals_)
    assert inspect.signature(wrapper) == signature
    assert wrapper(1, c=3, e=5) == ((1, 2, (), 3, 4, {"e": 5}),) * 2
    assert not set(globals_ or ()) - {"__builtins__"}
    again = with_signature(template, parameters, "<tensorlike test>", {"inner": function}, globals_)
    assert again.__code__ is not wrapper.__code__
