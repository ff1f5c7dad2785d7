"""A short run of the fuzzers of text, that they can fail, and the faults that they have found."""

import importlib
import warnings
from pathlib import Path

import pytest

from tensorlike import Schema, Spec, SpecError


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "tools" / "fuzz")
    run = importlib.import_module("texts").faults
    return lambda name, count: run(importlib.import_module(name).case, count, 0)


@pytest.mark.parametrize("name", ["grammar", "schemas"])
def test_a_short_run_finds_nothing(faults, name):
    assert list(faults(name, 150)) == []


def test_a_fast_path_that_passes_too_much_is_found(faults, monkeypatch):
    monkeypatch.setattr("tensorlike._guards.checked.contract.with_memory", lambda *_: lambda x: {})
    assert "the ways differ" in next(faults("grammar", 150))


def test_a_reader_that_lets_an_error_escape_is_found(faults, monkeypatch):
    monkeypatch.setattr("tensorlike._schemas.formats.files.brief", lambda value: value.missing)
    assert "AttributeError" in next(faults("schemas", 150))


@pytest.mark.parametrize("axis", ["1if", "0x1for", "'\\d'"])
def test_pythons_parser_does_not_warn_of_an_axis(axis):
    with warnings.catch_warnings(record=True) as caught, pytest.raises(SpecError, match="bad axis"):
        warnings.simplefilter("always")
        Spec(axis)
    assert caught == []


@pytest.mark.parametrize("spec", ["[n n//0]", "[9**99]", "[3 2] low=[[0],[1]]", "[n] one_hot dim=1"])
def test_a_schema_that_nothing_fits_has_no_example(spec):
    with pytest.raises(SpecError, match="found no example"):
        Schema({"x": spec}).example()


def test_a_refusal_does_not_repeat_a_long_name():
    with pytest.raises(SpecError, match="is not built in") as caught:
        Schema.from_yaml("keys: {x: {checks: [{options: {check_name: " + "x" * 3000 + "}}]}}")
    assert len(str(caught.value)) < 1000
    with pytest.raises(SpecError, match="found no example") as caught:
        Schema({"x" * 3000: "n"}, space="Tuple").example()
    assert len(str(caught.value)) < 1000
