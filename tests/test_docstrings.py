"""The examples in the docstrings of the public names, and of their methods, print what they show."""

import doctest
import importlib
import inspect
from typing import Annotated

import pytest
import torch

import fx_passes
import tensorlike
from tests.test_public_api import MODULES, is_ours

# What an example may use without importing it.
GIVEN = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "nn": torch.nn,
    "Annotated": Annotated,
    "tl": tensorlike,
    "fx_passes": fx_passes,
}


def public_names():
    for module in map(importlib.import_module, MODULES):
        yield module.__name__, module
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def docstrings():
    """Each distinct docstring of a public name or member, under the first name that leads to it."""
    found = {}
    for name, value in public_names():
        found.setdefault(value.__doc__, name)
        for base in filter(is_ours, value.__mro__ if inspect.isclass(value) else ()):
            for member in vars(base):
                found.setdefault(getattr(base, member, None).__doc__, f"{name}.{member}")
    return {name: text for text, name in found.items() if isinstance(text, str)}


EXAMPLES = {name: text for name, text in docstrings().items() if ">>>" in text}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        EXAMPLES[name], {**GIVEN, "__name__": "__main__"}, name, None, 0
    )
    report = []
    with tensorlike.set_level("values"):
        doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert not report, "".join(report)
