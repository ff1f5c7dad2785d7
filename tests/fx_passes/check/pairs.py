"""Model-written pairs of a correct file and one with a bug.

In `pairs/`, a case starts with `=== name code`. It is correct as it stands, and the text after `#!` replaces
its line to plant a bug with that code. A case without a code has no bug.
"""

import re
from pathlib import Path
from typing import NamedTuple

IMPORTS = """\
import abc, enum, math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Optional, TypedDict
import torch, tensorlike as tl
from beartype import beartype
from jaxtyping import Bool, Float, Int, jaxtyped
from tensorlike import Spec
from torch import Tensor, nn
from torch.nn import functional as F
"""


class Pair(NamedTuple):
    name: str
    code: str
    correct: str
    buggy: str


def _pairs():
    for file in sorted(Path(__file__).with_name("pairs").glob("*.txt")):
        cases = re.findall(r"^=== (\w+) ?(.*)\n((?:(?!===).*\n)*)", file.read_text(), re.MULTILINE)
        for index, (name, code, text) in enumerate(cases):
            head = "from __future__ import annotations\n" * (index % 2) + IMPORTS
            buggy = re.sub(r"^( *).*  #! (.*)", r"\1\2  # planted", text, flags=re.MULTILINE)
            yield Pair(name, code, head + re.sub(r"  #! .*", "", text), head + buggy)


PAIRS = list(_pairs())
