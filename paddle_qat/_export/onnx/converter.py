"""Walk a captured program, convert each op, and assemble the ONNX model."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from paddle.autograd.backward_utils import ValueDict, ValueSet
from paddle.pir import Block, Operation, Value

from ..._paddle.programs import needed_ops, operands, overwritten_value
from ..capture import Captured, op_name
from ..formats import OnnxUnavailableError, RefusedOpsError
from ..walk import Walk, require
from . import ops  # noqa: F401
from .builder import MARKER_DOMAIN, MARKER_OP
from .graph import Graph, Tensor
from .ops.spectral import ON_BOTH_PARTS, ON_EACH_PART, Complex, on_both_parts
from .registry import CONVERTERS

_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)


class UnsupportedOpsError(OnnxUnavailableError, RefusedOpsError):
    """Some ops have no ONNX form."""


def convert(captured: Captured) -> ir.Model:
    """The captured model in ONNX, with one ``Marker`` node for each call of a marker."""
    walk = _Converter(captured)
    refusals = walk.run()
    if any(map(_is_complex, captured.outputs)):
        refusals.append(("a complex output", "return paddle.as_real of it", ""))
    if refusals:
        raise UnsupportedOpsError(refusals, "These ops cannot be exported to ONNX:")
    inputs = [walk.inputs[name] for name in captured.input_names]
    results = dict(zip(captured.output_names, map(walk.read, captured.outputs)))
    return _assemble(walk.graph, inputs, results)


class _Converter(Walk):
    def __init__(self, captured: Captured) -> None:
        super().__init__(captured)
        self.graph = Graph([*captured.input_names, *captured.output_names])
        self.inputs: dict[str, Tensor] = {}
        self._readers = ValueDict()
        for value in [*(value for op in self.ops for value in operands(op)), *captured.outputs]:
            self._readers[value] = self._count_readers(value) + 1

    def translate(self, op: Operation) -> list[Any]:
        graph = self.graph
        graph.layer, graph.op = self.captured.layer_of(op), op_name(op)
        used = (index + 1 for index, value in enumerate(op.results()) if self._count_readers(value))
        graph.used_results = max(used, default=0)
        results = self._results(op)
        results = results if isinstance(results, tuple) else (results,)
        pairs = list(itertools.zip_longest(results[: op.num_results()], op.results()))
        for index, (y, value) in enumerate(pairs):
            is_missing = y is None and self._count_readers(value)
            require(not is_missing, f"its result number {index} is used")
        return [None if y is None else self._typed(y, value) for y, value in pairs]

    def placeholder(self, value: Value) -> Any:
        return _placeholder(value.type()) if self._count_readers(value) else None

    def _results(self, op: Operation) -> Any:
        name, graph = self.graph.op, self.graph
        if name == "data":
            key = op.str_attr("name")
            require(not _is_complex(op.result(0)), "complex numbers")
            self.inputs[key] = Tensor(ir.val(key), _dtype(op.result(0)))
            return self.inputs[key]
        if name == "builtin.parameter":
            key = op.str_attr("parameter_name")
            require(not _is_complex(op.result(0)), "complex numbers")
            return graph.stored(key, self.captured.parameters[key].view(_dtype(op.result(0))))
        if name in ("if", "while"):
            return tuple(self._control_flow(op))
        reads = [self.read(x) for x in op.operands_source()]
        if reads and isinstance(reads[0], Complex) and name in ON_BOTH_PARTS:
            return (on_both_parts(graph, reads[0]),)
        require(name in CONVERTERS, "no converter")
        if op.result(0).is_dense_tensor_type():
            graph.result_dtype, graph.result_rank = _dtype(op.result(0)), op.result(0).ndim
        if any(_is_complex(x) for x in [*op.operands_source(), op.result(0)]) and name != "fft_r2c":
            is_linear = name in ON_EACH_PART and not op.attrs().get("bias")
            require(is_linear and isinstance(reads[0], Complex), "complex numbers")
            parts = [CONVERTERS[name](graph, [part, *reads[1:]], op.attrs()) for part in reads[0]]
            return (Complex(*(y[0] if isinstance(y, tuple) else y for y in parts)),)
        return CONVERTERS[name](graph, reads, op.attrs())

    def _control_flow(self, op: Operation) -> list[Tensor]:
        graph, layer = self.graph, self.graph.layer
        condition, *start = (self.read(value) for value in op.operands_source())
        condition = graph.scalar(condition, bool)
        if graph.op == "if":
            chosen, other = (self._subgraph(block, []) for block in op.blocks())
            graph.layer = layer
            branches = {"then_branch": chosen, "else_branch": other}
            results = graph.emit_many(op.num_results(), "If", condition, **branches)
        else:
            turn = [Tensor(ir.val(None), np.dtype(dtype)) for dtype in ("int64", bool)]
            body = self._subgraph(next(iter(op.blocks())), turn)
            graph.layer = layer
            results = graph.emit_many(op.num_results(), "Loop", None, condition, *start, body=body)
        for result, value in zip(results, op.results()):
            result.dtype = _dtype(value)
        return results

    def _subgraph(self, block: Block, leading_inputs: list[Tensor]) -> ir.Graph:
        graph, (*body, last) = self.graph, block.ops
        inputs = [_placeholder(value.type()) for value in block.args()]
        require(all(isinstance(x, Tensor) for x in inputs), "a list of tensors grows in the loop")
        for tensor, value in zip(inputs, block.args()):
            self.write(value, tensor)
        own = ValueSet(block.args())
        with graph.subgraph() as subgraph:
            for x in (*leading_inputs, *inputs):
                x.value.name = graph.names.claim("state")
                subgraph.inputs.append(x.typed([None] * x.rank))  # Its size may change.
            for op in needed_ops(body, operands(last)):
                target = overwritten_value(op)
                is_own = target is None or target in own
                is_alias = op_name(op) == "share_data_"
                require(is_own or is_alias, "an in-place op inside it; use paddle.where")
                self.visit(op)
                for value in op.results() if is_own else ():
                    own.add(value)
            results = [self.read(value) for value in last.operands_source()]
            if leading_inputs:
                results[0] = graph.scalar(results[0], bool)
            subgraph.outputs.extend(graph.emit("Identity", y).typed(None) for y in results)
        return subgraph

    def _typed(self, result: Any, value: Value) -> Any:
        # The tensors of a list get their types when builtin.split takes them out.
        if isinstance(result, list):
            return result
        if isinstance(result, Complex):
            return Complex(*(self._typed(part, value) for part in result))
        result = self.graph.cast(result, _dtype(value))
        if result.data is None:
            result.shape = result.value.meta["shape"] = _shape(value)
        result.readers += self._count_readers(value)
        return result

    def _count_readers(self, value: Value) -> int:
        return self._readers[value] if value in self._readers else 0  # noqa: SIM401


def _dtype(value: Any) -> np.dtype:
    """Of a complex tensor, that of each part."""
    name = value.dtype.name.lower()
    name = {"complex64": "float32", "complex128": "float64"}.get(name, name)
    require(name in _DTYPES, f"dtype {name}")
    return np.dtype(name)


def _is_complex(value: Value) -> bool:
    is_tensor = value.initialized() and value.is_dense_tensor_type()
    return is_tensor and value.dtype.name.lower().startswith("complex")


def _shape(value: Any) -> tuple[int | None, ...]:
    return tuple(size if size >= 0 else None for size in value.shape)


def _placeholder(value_type: Any) -> Any:
    if (vector := value_type.as_vec_type()) is not None:
        return [_placeholder(item) for item in vector.as_list()]
    name = value_type.dtype.name.lower()
    return Tensor(
        ir.val(None), np.dtype(name if name in _DTYPES else "float32"), _shape(value_type)
    )


def _assemble(graph: Graph, inputs: list[Tensor], results: dict[str, Tensor]) -> ir.Model:
    model, root, graph.layer = graph.model, graph.model.graph, ""
    root.inputs.extend(map(_with_named_sizes, inputs))
    for name, result in results.items():
        output = result
        if result.op_type is None or result.value.is_graph_output():
            output = graph.emit("Identity", result)
            output.shape = result.shape
        output.value.name = name
        root.outputs.append(_with_named_sizes(output))
    RemoveUnusedNodesPass()(model)
    if any(node.op_type == MARKER_OP for node in root.all_nodes()):
        root.opset_imports[MARKER_DOMAIN] = 1
    return model


def _with_named_sizes(x: Tensor) -> ir.Value:
    # A shared name would promise that two sizes are equal, which nothing here has checked.
    name = x.value.name
    return x.typed([f"{name}_dim{i}" if size is None else size for i, size in enumerate(x.shape)])
