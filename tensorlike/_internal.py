"""All that `fx_passes` may use of this package, besides its public names. It is not for users."""

from tensorlike import _nodes
from tensorlike._base.bytecode import Bytecode
from tensorlike._base.codegen import CodeWriter, with_signature
from tensorlike._base.compilers import guard
from tensorlike._base.level import OFF, current_level, is_enforced, slow_path_reasons
from tensorlike._base.origin import Origin, StoredOrigin, failure, location
from tensorlike._base.recording import ProxyRecorder, record_source_lines, recorder_for, recording
from tensorlike._base.sites import Site, author_of, frame_outside
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import is_dynamic
from tensorlike._base.targets import NodeTarget
from tensorlike._base.torch_private import assert_metadata, compile_time, inline_only, is_view
from tensorlike._guards.bindings import Bindings
from tensorlike._guards.checked import contract_of
from tensorlike._match import patterns
from tensorlike._match.patterns import (
    ParsedPattern,
    Pattern,
)
from tensorlike._match.values import filled
from tensorlike._nodes.targets import GUARD_TARGETS, NOT_NONE, TENSOR, Clause, guard_target, recorded
from tensorlike._plan.overwrite import writable
from tensorlike._schemas.failures import origin_of
from tensorlike._schemas.formats.documents import write_atomically
from tensorlike._schemas.outline import Keys, as_spec
from tensorlike._schemas.structure import KeyTree, has_entries, values_at
from tensorlike._spec.arrays import sizes_text
from tensorlike._spec.bounds import (
    FLOATS,
    SIDES,
    Bound,
    End,
    Side,
    extent,
    held_by,
    limit_for,
    mapped,
    read_bound,
    read_tolerance,
)
from tensorlike._spec.dtypes import TORCH_DTYPES, TORCH_NAMES, parse_dtypes, torch_dtypes
from tensorlike._spec.precision import Precision
from tensorlike._spec.rules import (
    ANY_AXIS_DRIFT,
    LOOSEST,
    PARTIAL_SUMS,
    TIGHTEST,
    Rules,
    log_roundings,
    row_errors,
)
from tensorlike._spec.shapes import NAME, OPERATORS, Axis, Expression, Shape
from tensorlike._spec.spec import ANY_SHAPE, ParsedSpec, ShapeLike, parsed_spec, ranks_shape
from tensorlike._trees.memory import Labelled, is_ordinary
from tensorlike._trees.walks import dotted, first_path, leaves

__all__ = [
    "ANY_AXIS_DRIFT",
    "ANY_SHAPE",
    "FLOATS",
    "GUARD_TARGETS",
    "LOOSEST",
    "NAME",
    "NOT_NONE",
    "OFF",
    "OPERATORS",
    "PARTIAL_SUMS",
    "SIDES",
    "TENSOR",
    "TIGHTEST",
    "TORCH_DTYPES",
    "TORCH_NAMES",
    "Axis",
    "Bindings",
    "Bound",
    "Bytecode",
    "Clause",
    "CodeWriter",
    "End",
    "Expression",
    "KeyTree",
    "Keys",
    "Labelled",
    "NodeTarget",
    "Origin",
    "ParsedPattern",
    "ParsedSpec",
    "Pattern",
    "Precision",
    "ProxyRecorder",
    "Rules",
    "Shape",
    "ShapeLike",
    "Side",
    "Site",
    "StoredOrigin",
    "_nodes",
    "as_spec",
    "assert_metadata",
    "author_of",
    "compile_time",
    "contract_of",
    "current_level",
    "dotted",
    "extent",
    "failure",
    "filled",
    "first_path",
    "frame_outside",
    "guard",
    "guard_target",
    "has_entries",
    "held_by",
    "inline_only",
    "is_dynamic",
    "is_enforced",
    "is_ordinary",
    "is_view",
    "leaves",
    "limit_for",
    "location",
    "log_roundings",
    "mapped",
    "origin_of",
    "parse_dtypes",
    "parsed_spec",
    "patterns",
    "ranks_shape",
    "read_bound",
    "read_tolerance",
    "record_source_lines",
    "recorded",
    "recorder_for",
    "recording",
    "row_errors",
    "sizes_text",
    "slow_path_reasons",
    "stored_in",
    "torch_dtypes",
    "values_at",
    "with_signature",
    "writable",
    "write_atomically",
]
