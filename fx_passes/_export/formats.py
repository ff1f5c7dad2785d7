"""How each kind of file is written, and how it is run."""

import abc
import io
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_arg

from fx_passes._export.axes import Axes
from fx_passes._export.example import Inputs, name_of
from fx_passes._export.failures import exporting
from fx_passes._lowering.optional import require_onnx
from fx_passes._lowering.torch_private import map_leaves, tensors_by_path
from tensorlike import SpecError

_Target: TypeAlias = Literal["export", "onnx"]
_RANDOM: re.Pattern[str] = re.compile("Random.*|Multinomial|Bernoulli|Dropout")
_LARGEST_ONNX: int = 2**31  # bytes, which is protobuf's limit


class Loaded(NamedTuple):
    """A file that is ready to run."""

    run: Callable[[Inputs], list[Tensor]]
    draws: frozenset[int] = frozenset()  # the outputs that depend on random numbers other than torch's


class Format(abc.ABC):
    target: _Target

    @abc.abstractmethod
    def written(self, lowered: GraphModule, example: Inputs, axes: Axes, result: object) -> bytes:
        """The content of the file. `result` is what the module gives for the example."""

    @abc.abstractmethod
    def loaded(self, data: bytes) -> Loaded: ...


def _by_position(inputs: Inputs) -> tuple[object, ...]:
    """A lowered module has no keyword-only parameters, and export would pass keywords in the wrong places."""
    return tuple(inputs.bound.arguments.values())


def _dynamic_shapes(example: Inputs, axes: Axes) -> Any:
    """With `AUTO`, a size that the layers fix is no error."""
    shapes: Any = cast(Any, torch.export).ShapesCollection()
    every = [axis for group in axes.values() for axis in group]
    for path, tensor in example.tensors.items():
        shapes[tensor] = {index: torch.export.Dim.AUTO for at, index in every if at == path}
    return shapes


class ProgramFile(Format):
    target: _Target = "export"

    def written(self, lowered: GraphModule, example: Inputs, axes: Axes, result: object) -> bytes:
        # The file holds its example, and the whole storage of each tensor.
        blank = example.with_tensors({path: torch.zeros_like(each) for path, each in example.tensors.items()})
        stream = io.BytesIO()
        with exporting("export the module", lowered):
            shapes = _dynamic_shapes(blank, axes)
            program = torch.export.export(lowered, _by_position(blank), dynamic_shapes=shapes, strict=False)
            _give_regions_results(program.graph_module)
            _add_sizes_in_pairs(program.graph_module)
            _drop_unused_ranges(program)
            torch.export.save(program, stream)
        return stream.getvalue()

    def loaded(self, data: bytes) -> Loaded:
        with exporting("load the exported program"):
            module = torch.export.load(io.BytesIO(data)).module()
        return Loaded(lambda inputs: list(tensors_by_path(module(*_by_position(inputs.copy()))).values()))


def _give_regions_results(program: GraphModule) -> None:
    """torch cannot load a region without a result, such as a `no_grad` that only updates a buffer."""
    for module in [module for module in program.modules() if isinstance(module, GraphModule)]:
        for node in list(module.graph.nodes):
            if node.op != "call_function" or not isinstance(given := node.meta.get("val"), tuple) or given:
                continue
            name = next(source.target for source in node.all_input_nodes if source.op == "get_attr")
            body = cast(GraphModule, module.get_submodule(name))
            if tensors := [step for step in body.graph.nodes if isinstance(step.meta.get("val"), Tensor)]:
                body.graph.output_node().args, node.meta["val"] = (
                    ((tensors[-1],),),
                    (tensors[-1].meta["val"],),
                )
                body.recompile()
            else:
                module.graph.erase_node(node)
        module.recompile()


def _add_sizes_in_pairs(program: GraphModule) -> None:
    """torch writes a sum of three sizes with `sym_sum`, which it then cannot save."""
    for module in [module for module in program.modules() if isinstance(module, GraphModule)]:
        for node in module.graph.find_nodes(op="call_function", target=torch.sym_sum):
            total, *terms = node.args[0] if len(node.args) == 1 else node.args
            for term in terms:
                with module.graph.inserting_before(node):
                    total = module.graph.call_function(operator.add, (total, term))
                total.meta.update(
                    node.meta, val=operator.add(*map_arg(total.args, lambda each: each.meta["val"]))
                )
            node.replace_all_uses_with(total)
            module.graph.erase_node(node)
        module.recompile()


def _drop_unused_ranges(program: torch.export.ExportedProgram) -> None:
    """Trying a branch or a loop leaves symbols behind, and loading would warn of each."""
    from torch.fx.experimental.symbolic_shapes import free_symbols  # which loads sympy

    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]
    values = [node.meta.get("val") for graph in graphs for node in graph.nodes if node.op != "get_attr"]
    used = free_symbols(values)
    for size in [size for size in program.range_constraints if size.is_symbol and size not in used]:
        del program.range_constraints[size]


class OnnxFile(Format):
    target: _Target = "onnx"

    def __init__(self) -> None:
        require_onnx("onnx", "onnxscript", "onnxruntime")
        self._draws: frozenset[int] = frozenset()

    def written(self, lowered: GraphModule, example: Inputs, axes: Axes, result: object) -> bytes:
        from fx_passes._lowering.targets.onnx.operators import TRANSLATIONS  # which needs onnxscript

        if sum(tensor.nbytes for tensor in [*lowered.parameters(), *lowered.buffers()]) >= _LARGEST_ONNX:
            remedy = "give lower_guards(traced, target='onnx') to torch.onnx.export"
            raise SpecError(f"one ONNX file holds less than 2 GiB of weights; {remedy}")
        inputs = list(map(name_of, example.tensors))
        outputs = _output_names(result, inputs)
        with exporting("export the module to ONNX", lowered):
            program: Any = torch.onnx.export(
                lowered,
                (*_by_position(example), {}),  # it takes a last dict for the keyword arguments
                dynamic_shapes=_dynamic_shapes(example, axes),
                custom_translation_table=dict(TRANSLATIONS),
                verbose=False,
            )
        signature = program.exported_program.graph_signature
        if changed := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
            remedy = "call eval() first, or export to .pt2"
            raise SpecError(f"the module changes {changed[0]}, and an ONNX file has no state; {remedy}")
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, which would be most of a small file
            if node.op_type == "Dropout":
                warnings.warn("the file applies dropout; call eval() first to turn that off", stacklevel=3)
        _name_values(program.model.graph, inputs + outputs)
        _name_sizes(program.model.graph, example, axes)
        self._draws = _drawn_outputs(program.model.graph)
        return bytes(program.model_proto.SerializeToString())

    def loaded(self, data: bytes) -> Loaded:
        import onnxruntime  # type: ignore[import-untyped]  # it has no annotations

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # it would print each rejection
        with exporting("load the file in onnxruntime"):
            session: Any = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])

        def run(inputs: Inputs) -> list[Tensor]:
            arrays = {name_of(path): tensor.numpy(force=True) for path, tensor in inputs.tensors.items()}
            return list(map(torch.as_tensor, session.run(None, arrays)))

        return Loaded(run, self._draws)


def _output_names(result: object, taken: list[str]) -> list[str]:
    """The keys or fields of the result where it has them, and otherwise `output`, `output_0` and so on."""

    def require_tensor(path: tuple[object, ...], part: object) -> None:
        if part is not None and not isinstance(part, Tensor):
            where = "".join(f"[{key!r}]" for key in path)
            raise SpecError(f"ONNX gives only tensors, and result{where} is a {type(part).__name__}")

    map_leaves(require_tensor, result)
    paths = list(tensors_by_path(result))
    if not paths:
        raise SpecError("ONNX gives only tensors, and the module returns none")
    is_named = all(path and isinstance(path[0], str) and name_of(path) not in taken for path in paths)
    return [name_of(path if is_named else ("output", *path)) for path in paths]


def _name_values(graph: Any, names: list[str]) -> None:
    """Names the inputs and the outputs. The exporter's own options let a weight keep the same name."""
    for value in [
        *graph.initializers.values(),
        *(each for node in graph.all_nodes() for each in node.outputs),
    ]:
        if value.name in names:
            value.name += ".inner"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name


def _name_sizes(graph: Any, example: Inputs, axes: Axes) -> None:
    """Puts the names in the place of export's symbols, also in a size such as `2*s77`."""
    import onnx_ir

    shapes = {path: value.shape for path, value in zip(example.tensors, graph.inputs, strict=True)}
    names = {str(shapes[path][index]): name for name in reversed(axes) for path, index in axes[name]}
    for value in [*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)]:
        if value.shape is not None:
            sizes = [size if isinstance(size, int) else size.value for size in value.shape]
            value.shape = onnx_ir.Shape([_renamed(size, names) for size in sizes])


def _renamed(size: int | str | None, names: dict[str, str]) -> int | str | None:
    return re.sub(r"\bs\d+\b", lambda at: names.get(at[0], at[0]), size) if isinstance(size, str) else size


def _drawn_outputs(graph: Any) -> frozenset[int]:
    import onnx_ir

    drawn: set[object] = set()
    for node in graph:
        blocks = [each.value for each in node.attributes.values() if each.type == onnx_ir.AttributeType.GRAPH]
        steps = [
            node,
            *(step for block in blocks for step in block.all_nodes()),
        ]
        is_drawn = any(_RANDOM.fullmatch(step.op_type) or drawn.intersection(step.inputs) for step in steps)
        if is_drawn and node.op_type not in ("Range", "Shape"):  # a guard's token holds no value
            drawn.update(node.outputs)
    return frozenset(index for index, output in enumerate(graph.outputs) if output in drawn)


FORMATS: dict[str, type[Format]] = {".onnx": OnnxFile, ".pt2": ProgramFile}
