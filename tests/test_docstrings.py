"""Each public name has an example that prints what it shows, and the reference is made from them."""

import doctest
import inspect
from typing import Annotated
from unittest.mock import patch

import pytest
import torch

import fx_passes
import tensorlike
from tensorlike.adapters import tensor_adapters
from tools.make_reference import MODULES, PAGE, exports, is_ours, members, reference

# What an example may use without importing it.
GIVEN = {
    "__name__": "__main__",
    "torch": torch,
    "Tensor": torch.Tensor,
    "nn": torch.nn,
    "Annotated": Annotated,
    "tl": tensorlike,
    "fx_passes": fx_passes,
}
PUBLIC = {
    f"{module}.{name}": value
    for module in MODULES
    for name, value in exports(module).items()
    if is_ours(value)
}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
METHODS = {f"{name}.{key}": each for name, cls in CLASSES.items() for key, each in members(cls).items()}
EXAMPLES = {
    name: value.__doc__ for name, value in (PUBLIC | METHODS).items() if ">>>" in (value.__doc__ or "")
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], GIVEN, name, None, 0)
    report = []
    with tensorlike.set_level("values"), patch.dict(tensor_adapters):  # an example registers an adapter
        doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert not report, "".join(report)


def test_every_public_function_and_class_has_an_example():
    exceptions = {name for name, cls in CLASSES.items() if issubclass(cls, Exception)}
    assert PUBLIC.keys() - exceptions - EXAMPLES.keys() == set()


def test_every_public_class_and_method_has_a_docstring():
    undocumented = [name for name, value in (CLASSES | METHODS).items() if not value.__doc__]
    assert [name for name in undocumented if not name.endswith("__call__")] == []


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run `make reference`"
