"""Walk a captured program, and spell each op in the legacy form."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.base.proto import framework_pb2
from paddle.pir import Operation, Value

from ..._paddle.programs import overwritten_value
from ..capture import MARKER_ATTRIBUTE, Captured, op_name
from ..emitters import Marks
from ..formats import RefusedOpsError, UnwritableError
from ..walk import Unsupported, Walk
from .program import LegacyOp, LegacyProgram, Variable, kind_of, proto_of
from .qdq import QdqWriter
from .spellings import SPELLINGS, Operand
from .workarounds import apply_workarounds, fence

_LISTS = (framework_pb2.INTS, framework_pb2.LONGS, framework_pb2.FLOATS)
_RESHAPES = ("assign", "cast", "flatten", "reshape", "squeeze", "unsqueeze")
_LARGEST_INDEX = 2**31 - 1


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def has_legacy_form(op: str) -> bool:
    return op in SPELLINGS or hasattr(_Translator, f"_{op.removeprefix('builtin.')}")


def translate(captured: Captured, marks: Marks, in_float: bool = False) -> QdqWriter:
    """The program, with what is known of its integers. One ``in_float`` is only for timing."""
    translator = _Translator(captured, marks, in_float)
    if refusals := translator.run():
        raise RefusedOpsError(refusals, "These ops cannot go into a .pdmodel file:")
    program = translator.program
    program.inputs = [*map(translator.read, captured.inputs)]
    for name, y in zip(captured.output_names, map(translator.read, captured.outputs)):
        is_own = y.producer and y.grid is None and y not in program.outputs
        y = y if is_own else program.add(fence(program, y)).result
        y.name = name
        program.outputs.append(y)
    if not in_float:
        apply_workarounds(translator.qdq)
    return translator.qdq


class _Translator(Walk):
    def __init__(self, captured: Captured, marks: Marks, in_float: bool) -> None:
        super().__init__(captured)
        self.program = LegacyProgram([*captured.input_names, *captured.output_names])
        self.qdq = QdqWriter(self.program, marks, in_float)

    def placeholder(self, value: Value) -> Any:
        def of_type(kind: Any) -> Any:
            if (vector := kind.as_vec_type()) is not None:
                return [of_type(item) for item in vector.as_list()]
            name, dtype = self.program.names.claim("t"), kind.dtype.name.lower()
            if dtype not in np.sctypeDict or dtype == "bfloat16":
                raise UnwritableError(f"A .pdmodel cannot hold {dtype}. Cast the model to float32.")
            return Variable(name, np.dtype(dtype), tuple(kind.shape))

        is_tensor = value.initialized() and (value.is_dense_tensor_type() or value.is_combine())
        return of_type(value.type()) if is_tensor else None

    def translate(self, op: Operation) -> list[Any]:
        name = op_name(op) if overwritten_value(op) is None else op_name(op).removesuffix("_")
        reads = [self.read(x) for x in op.operands_source()]
        if op.has_attr(MARKER_ATTRIBUTE):
            return [self.qdq.mark(op.str_attr(MARKER_ATTRIBUTE), reads[0])]
        if name in ("builtin.combine", "builtin.split"):
            return [reads] if name == "builtin.combine" else reads[0]
        if not has_legacy_form(name):
            raise Unsupported("it has no legacy form here")
        results, attributes = [self.placeholder(value) for value in op.results()], op.attrs()
        if name in _RESHAPES and reads[0].data is not None and -1 not in results[0].shape:
            data = reads[0].data.reshape(results[0].shape).astype(results[0].dtype)
            return [self.program.constant(reads[0].name, data)]
        if name in _RESHAPES and (weight := self.qdq.lifted_weight(reads[0], results[0].shape)):
            return [weight]
        if special := getattr(self, f"_{name.removeprefix('builtin.')}", None):
            results[0] = special(reads, results[0], attributes)
        else:
            self._spell(name, dict(zip(op.get_input_names(), reads)), results, attributes)
        return results

    def _spell(
        self, name: str, reads: dict[str, Any], results: list[Any], given: dict[str, Any]
    ) -> None:
        spelling = SPELLINGS[name]
        if name == "channel_shuffle" and given["data_format"] != "NCHW":
            spelling = spelling._replace(type=name, renamed={})
        if name == "rnn":  # The legacy form has the state of its dropout only as a result.
            del reads["dropout_state_in"]
        if name == "unpool":
            given = given | {"unpooling_type": "max"}
        proto, op = proto_of(spelling.type), LegacyOp(spelling.type, {}, {})
        if proto is None:
            raise Unsupported("this Paddle has no legacy form of it")
        slots = {_plain(slot.name): slot.name for slot in proto.inputs}
        known = {attribute.name: attribute.type for attribute in proto.attrs}
        for key, value in given.items():
            key = spelling.renamed.get(key, key)
            if key in known and isinstance(value, paddle.base.core.DataType):
                value = -1 if value.name == "UNDEFINED" else int(kind_of(value.name.lower()))
            if key in known:
                op.attributes[key] = value
        for key, x in reads.items():
            if x is not None and key in spelling.operands:
                operand = spelling.operands[key]
                self._place(op, operand, x, known[operand.attribute] in _LISTS)
            elif x is not None:
                slot = slots.get(_plain(spelling.renamed.get(key, key)))
                if slot is None:
                    raise Unsupported(f"the legacy form takes no {key}")
                variables = [*x] if isinstance(x, list) else [x]
                is_size = slot in ("OutSize", "SizeTensor")
                op.inputs[slot] = [*map(self._index, variables)] if is_size else variables
        for index, slot in enumerate(proto.outputs):
            y = results[index] if index < len(results) else None
            if y is None and not slot.dispensable:
                y = self.program.like(op.reads[0])
            if y is not None:
                op.outputs[slot.name] = y if isinstance(y, list) else [y]
        if op.type == "batch_norm":  # The op insists on this, though it does not write them.
            op.outputs |= {f"{key}Out": op.inputs[key] for key in ("Mean", "Variance")}
        if "in_dtype" in known and name == "cast":
            op.attributes["in_dtype"] = int(kind_of(op.reads[0].dtype))
        if "infer_flags" in known:  # Without them strided_slice crashes.
            op.attributes.setdefault("infer_flags", [1] * len(op.attributes["axes"]))
        if "reduce_all" in known:
            op.attributes["reduce_all"] = not op.attributes.get("dim")
        self.qdq.add(op)

    def _place(self, op: LegacyOp, operand: Operand, x: Any, is_list: bool) -> None:
        items = x if isinstance(x, list) else [x]
        if all(item.data is not None for item in items):
            numbers = [number for item in items for number in item.data.ravel().tolist()]
            if is_list:
                numbers = [min(max(number, -_LARGEST_INDEX), _LARGEST_INDEX) for number in numbers]
            op.attributes[operand.attribute] = numbers if is_list else numbers[0]
            return
        slot = operand.list_slot if isinstance(x, list) else operand.tensor_slot
        if not slot:
            raise Unsupported(f"its {operand.attribute} must be constant")
        op.inputs[slot] = [*map(self._index, items)]
        if is_list:
            count = len(items) if isinstance(x, list) else max(x.shape[0], 1) if x.shape else 1
            op.attributes[operand.attribute] = [-1] * count if op.type != "reshape2" else []

    def _index(self, x: Variable) -> Variable:
        """Legacy ops take their sizes as int32."""
        return self._converted(x, "int32") if x.dtype == np.int64 else x

    def _converted(self, x: Variable, dtype: Any) -> Variable:
        if x.data is not None:
            return self.program.constant(x.name, x.data.astype(dtype))
        return self.program.cast(x, dtype)

    def _data(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        y.name = attributes["name"]
        return y

    def _parameter(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        name = attributes["parameter_name"]
        return self.program.constant(name, self.captured.parameters[name])

    def _full(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        values = np.array(attributes.get("value", attributes.get("values"))).astype(y.dtype)
        filled = np.full(y.shape, values) if values.ndim == 0 else values.reshape(y.shape)
        return self.program.constant("constant", filled)

    def _share_data(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        return reads[0]

    _full_int_array = _assign_value = _full

    def _shape64(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        sizes = Variable(y.name, np.dtype("int32"), y.shape)
        self._spell("shape", {"input": reads[0]}, [sizes], {})
        return self.program.cast(sizes, y.dtype)

    def _dropout(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        if not attributes["is_test"]:
            raise Unsupported("it is random even in evaluation")
        if attributes["mode"] == "upscale_in_train":
            return reads[0]
        kept = 1 - (attributes["p"] if "p" in attributes else reads[-1].data.item())
        self._spell("scale", {"x": reads[0]}, [y], {"scale": kept})
        return y

    def _linear_v2(self, reads: list[Any], y: Variable, attributes: dict[str, Any]) -> Variable:
        product, transposes = self.program.like(y), attributes.get("transpose_weight", False)
        self._spell(
            "matmul", {"x": reads[0], "y": reads[1]}, [product], {"transpose_y": transposes}
        )
        self._spell("add", {"x": product, "y": reads[2]}, [y], {})
        return y
