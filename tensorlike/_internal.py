"""All that `fx_passes` may use of this package, besides its public names. It is not for users."""

# isort: skip_file

# Places in the user's code.
from tensorlike._base.bytecode import Bytecode as Bytecode
from tensorlike._base.origin import Origin as Origin, StoredOrigin as StoredOrigin
from tensorlike._base.sites import Site as Site, author_of as author_of, frame_outside as frame_outside

# Writing a node target: its registry, its stored path, and whether it records, runs or is switched off.
from tensorlike._base.level import is_enforced as is_enforced, slow_path_reasons as slow_path_reasons
from tensorlike._base.recording import record_source_lines as record_source_lines, recording as recording
from tensorlike._base.stored import stored_in as stored_in
from tensorlike._base.targets import NodeTarget as NodeTarget, recorded as recorded

# The functions that guard nodes call, and their arguments.
from tensorlike import _nodes as _nodes
from tensorlike._match.values import filled as filled
from tensorlike._nodes.targets import StoredClause as StoredClause
from tensorlike._schemas.structure import KeyTree as KeyTree, values_at as values_at

# What a Spec or a pattern of Specs says.
from tensorlike._match.patterns import ParsedPattern as ParsedPattern, Pattern as Pattern
from tensorlike._schemas.as_pattern import as_pattern as as_pattern
from tensorlike._spec.bounds import End as End
from tensorlike._spec.dtypes import TORCH_NAMES as TORCH_NAMES
from tensorlike._spec.precision import Precision as Precision
from tensorlike._spec.rules import Rules as Rules
from tensorlike._spec.shapes import Axis as Axis, Shape as Shape
from tensorlike._spec.spec import ParsedSpec as ParsedSpec
from tensorlike._spec.spec import ShapeLike as ShapeLike, parsed_spec as parsed_spec

# Broadcasting and distributions.
from tensorlike._guards.broadcasting import before_layer as before_layer
from tensorlike._nodes.distributions import DISTRIBUTION_SHAPES as DISTRIBUTION_SHAPES
from tensorlike._spec.broadcasting import INDEXING as INDEXING, expanded_pair as expanded_pair
from tensorlike._spec.broadcasting import broadcasting_operation as broadcasting_operation

# Checked functions, and the names that their guards share.
from tensorlike._guards.annotations.namespaces import HintNamespace as HintNamespace
from tensorlike._guards.annotations.reader import PatternReader as PatternReader
from tensorlike._base.signatures import annotations_of as annotations_of, signature_of as signature_of
from tensorlike._guards.bindings import Bindings as Bindings
from tensorlike._guards.checked import contract_of as contract_of
from tensorlike._guards.checked.contract import Contract as Contract

# Changing a package's modules as they are imported.
from tensorlike._hook.importing import ImportHook as ImportHook, add_import as add_import
from tensorlike._hook.importing import placed as placed, preamble_length as preamble_length

# Generated code, and code that torch's compilers trace.
from tensorlike._base.codegen import CodeWriter as CodeWriter, with_signature as with_signature
from tensorlike._base.symbolic import is_dynamic as is_dynamic
from tensorlike._base.torch_private import assert_metadata as assert_metadata
from tensorlike._nodes.torch_private import GeneratedForward as GeneratedForward
from tensorlike._base.torch_private import compile_time as compile_time, inline_only as inline_only

# Tensors, trees and files.
from tensorlike._schemas.formats.documents import write_atomically as write_atomically
from tensorlike._trees.memory import is_ordinary as is_ordinary
from tensorlike._trees.walks import first_path as first_path
from tensorlike._base.limits import require_within as require_within
from tensorlike._base.collector import without_collections as without_collections
