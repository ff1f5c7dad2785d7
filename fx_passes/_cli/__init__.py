"""The `tensorlike` command.

It reads arguments, loads targets and prints, a file for each command. It may import every folder.
"""

import argparse
import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fx_passes._cli.terminal import FINDINGS, MISUSE, UsageError, note

_INTERRUPTED = 130
_EXIT_CODES = "exit status: 0 clean, 1 findings, 2 misuse"
_INPUT = "one argument; repeat it for each"
_OUTPUT = "write a picture: .svg, .png, .pdf, or .dot without Graphviz"
_PATH = "a Python file, or a folder of them"
_TARGETS = """\
TARGET is package.module:name or file.py:name. It names a torch.nn.Module, a method such as
Critic.values, a function of tensors, or a class or function that builds one of these without
arguments. For inputs that are not plain tensors, the builder returns (model, args) or
(model, args, kwargs). Otherwise inputs come from --input or from annotations.

inputs:
  --input "4 8"                        float32
  --input "batch 8"                    a named size, for which shapes are worked out in general
  --input "4 16 int64"                 with a dtype
  --input "i64[4 16] low=0 high=99"    a whole Spec
  --input "mask=4 16 bool"             a keyword argument
"""
_CHECK = """\
Calls each function and method that has Spec or jaxtyping annotations, or guards on its arguments,
on tiny tensors, and reports shape and dtype bugs. It IMPORTS AND RUNS your code, in a separate
process and a temporary folder. Settings are read from pyproject.toml or setup.cfg.
"""
_DOCTOR = """\
Runs the model on an example. Lists every line on its path that stops symbolic_trace or that it
would silently get wrong, each with its cure, and then the shape bugs that fx_passes.verify finds.
"""
_FIX = """\
Rewrites `assert` and `if ...: raise` on a tensor's type, rank, shape, dtype, device or sizes as
guards, which torch.fx can trace. Messages, exception types, type narrowing and the rest of the
file stay as they are. What is not surely a tensor check is left alone. So is a check that keeps
the stock tracer from a model that it would get wrong, and one with the comment `# tensorlike: keep`.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        run: Callable[..., int] = importlib.import_module(f"{__name__}.{command}").run
        return run(**options)
    except UsageError as error:
        note(f"tensorlike {command}: error: {' '.join(str(error).splitlines())}")
        return MISUSE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FINDINGS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensorlike",
        description="Make a PyTorch code base traceable, and find its shape bugs.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("tensorlike"))
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    command = functools.partial(commands.add_parser, formatter_class=argparse.RawDescriptionHelpFormatter)
    _add_check_arguments(
        command(
            "check",
            help="find the shape bugs of annotated functions, without data",
            description=_CHECK,
            epilog="exit status: 0 no errors, 1 errors, 2 misuse",
        )
    )
    examine = command(
        "doctor",
        help="list every line that stops torch.fx.symbolic_trace, or that it gets wrong",
        description=_DOCTOR,
        epilog=f"{_TARGETS}\n{_EXIT_CODES}",
    )
    rewrite = command(
        "fix",
        help="rewrite checks on tensors as guards",
        description=_FIX,
        epilog="exit status: 0 nothing is left to convert, 1 a diff or a skipped file, 2 misuse",
    )
    display = command(
        "show",
        help="print a model's shapes and guards, or draw them",
        description="Prints each operation of the model with its shape and its guards, or draws the graph.",
        epilog=f"{_TARGETS}\nexit status: 0 shown, 1 shown with a shape that cannot fit, 2 misuse",
    )
    for each in (examine, display):
        each.add_argument("target", metavar="TARGET", help="package.module:name or file.py:name")
        each.add_argument(
            "-i", "--input", dest="texts", action="append", default=[], metavar="SHAPE", help=_INPUT
        )
    examine.add_argument("--json", dest="as_json", action="store_true", help="print the findings as JSON")
    display.add_argument("-o", "--output", type=Path, metavar="FILE", help=_OUTPUT)
    rewrite.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=_PATH)
    rewrite.add_argument("--write", action="store_true", help="change the files instead of printing a diff")
    return parser


def _add_check_arguments(check: argparse.ArgumentParser) -> None:
    check.add_argument("paths", nargs="*", metavar="PATH", help=f"{_PATH}, or the name of a package")
    output = check.add_mutually_exclusive_group().add_argument
    output("--format", dest="output_format", choices=("text", "json", "github", "sarif"))
    output("--json", dest="output_format", action="store_const", const="json", help="as --format json")
    option = check.add_argument
    option("--strict", action="store_true", help="fail on warnings and on skipped functions too")
    option("--exclude", action="append", metavar="PATTERN", help="paths or dotted names to leave out")
    option("--ignore", action="append", metavar="CODE", help="codes to leave out")
    option("--timeout", metavar="SECONDS", help="for one call (default: 15)")
    option("--memory", metavar="GIB", help="for one function (default: 4)")
    option("--runs", metavar="COUNT", help="combinations of options for one function (default: 64)")
    option("--config", type=Path, metavar="FILE", help="the file with the settings")
