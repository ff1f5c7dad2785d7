"""The pytest plugin. Every run of pytest loads this file, so it imports nothing until an option asks.

That is why it stands outside `tensorlike`, which imports torch. It may import every folder of both packages.
"""

import pytest

_OPTIONS = {
    "--tensorlike": "enforce the package's shape annotations, as if each function had @checked",
    "--tensorlike-check": "collect a test for each function that `tensorlike check` would check",
    "--tensorlike-annotate": "print a diff that annotates the package with the shapes that the tests used",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tensorlike", "tensor shapes (repeat an option, or give packages with commas)")
    for option, text in _OPTIONS.items():
        group.addoption(option, action="append", default=[], metavar="PACKAGE", help=text)
    group.addoption("--tensorlike-diff", metavar="FILE", help="write that diff to a file instead")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This comes before any conftest.py has imported the package."""
    _start(early_config, {**vars(vars(early_config)["known_args_namespace"])})


def pytest_configure(config: pytest.Config) -> None:
    """For when a conftest.py names this plugin, which is too late for the hook above."""
    _start(config, vars(config.option))


def _start(config: pytest.Config, options: dict[str, object]) -> None:
    if any(value for name, value in options.items() if name.startswith("tensorlike")):
        from pytest_tensorlike._options import start

        start(config, options)
