"""Turning a program's ops into instructions and stock layers."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any

import numpy as np
import paddle
from paddle.autograd.backward_utils import ValueDict
from paddle.pir import Operation, Value

from .._config.ops import OPS
from .._paddle.programs import Names, operands, overwritten_value, with_inner_ops
from .layers import MATCHERS, Match
from .model import (
    Block,
    Device,
    Dtype,
    If,
    Instruction,
    Several,
    Sizes,
    Slot,
    Stored,
    While,
    slots_in,
)
from .operands import Literal, Saved, Tensors, Unloadable
from .ops import RANDOM, SETTINGS, can_run

_COPIES = ("assign", "assign_out", "memcpy", "memcpy_d2h", "memcpy_h2d", "print", "share_data")
_RESHAPES = ("flatten", "reshape", "squeeze", "unsqueeze")
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_WITHOUT_EFFECT = ("builtin.shadow_output", "data", "feed", "fetch", "cf.yield")
_LARGEST_LITERAL = 64
"""A larger ``full`` runs in each pass, so that loading takes no more memory than the files do."""


def short_name(op: Operation) -> str:
    """An op that works in place goes by the name of the one that does not."""
    return op.name().removeprefix("pd_op.").rstrip("_")


class Translator:
    """Of one block. ``problems`` gathers, for each op that cannot be loaded, the reason."""

    def __init__(self, block: Block, tensors: Tensors, outer: Translator | None = None) -> None:
        self._block, self._tensors, self._outer = block, tensors, outer
        self.problems: dict[str, str] = outer.problems if outer else {}
        self._read_parameters: set[str] = outer._read_parameters if outer else set()
        self._known = ValueDict()
        self._aliases = ValueDict()
        """The values that name one tensor, which ops change in place."""
        self._numbers = itertools.count()
        self._instructions: list[Instruction] = []
        self._layers: dict[Any, str] = {}
        self._keys: dict[Any, str] = {}
        self._names = Names([*dir(block), "interface"])
        self._bias_adds: dict[int, Operation] = {}

    def run(self, ops: list[Operation], inputs: list[Value], outputs: list[Any]) -> Block:
        block = self._block
        block._inputs = tuple(self._new_slot(value).number for value in inputs)
        self._reserve_op_names(with_inner_ops(ops))
        self._translate_all(ops)
        self._finish([self._read(value) for value in outputs])
        for key in block._sub_layers.keys() - {step.op for step in block._instructions}:
            del block._sub_layers[key]
        return block

    def _translate_all(self, ops: list[Operation]) -> None:
        for op in ops:
            try:
                self._translate(op)
            except Unloadable as reason:
                self.problems.setdefault(short_name(op), str(reason))
                for value in filter(Value.initialized, op.results()):
                    self._new_slot(value)

    def _finish(self, outputs: list[Any]) -> set[int]:
        """Make the block compute ``outputs``. Returns the slots that this takes."""
        block = self._block
        block._outputs = self._as_tensor(outputs)
        block._instructions, needed = _with_frees(self._instructions, block._outputs)
        return needed

    def _decided(self, condition: Any) -> int | None:
        """Its value, if no input has a say. Paddle 2 saved a branch for ``if self.alpha:``."""
        needed, block = self._finish([condition]), self._block
        if self.problems or not needed.isdisjoint(block._inputs):
            return None
        if any(step.is_layer or step.op in RANDOM for step in block._instructions):
            return None
        return int(Block.forward(block).item())

    def _reserve_op_names(self, ops: list[Operation]) -> None:
        """A target calls ops ``add_0`` and so on. Layers must not have those names."""
        convolutions = (op for op in ops if short_name(op) in OPS["conv2d"].functions)
        computed = sum(not _comes_from_the_file(op.operand_source(1)) for op in convolutions)
        self._names.taken.update(f"conv2d_{index}" for index in range(computed))

    def _claim(self, name: str) -> str:
        word = re.sub(r"\W|^(?=[\d_])|^$", "_", name, flags=re.ASCII).lstrip("_") or "tensor"
        kind, _, number = word.rpartition("_")
        is_an_ops = number.isdigit() and kind in (*OPS, "merged") and kind != "conv2d"
        return self._names.claim(f"{word}_" if is_an_ops else word)

    def _new_slot(self, value: Value | None = None) -> Slot:
        slot = Slot(next(self._numbers))
        if value is not None:
            self._known[value] = slot
        return slot

    def _read(self, value: Value | None) -> Any:
        if value is None or not value.initialized():
            return None
        if value in self._known or self._outer is None:
            return self._known[value]
        return self._outer._read(value)

    def _translate(self, op: Operation) -> None:
        name, given = short_name(op), op.attrs()
        if name in _WITHOUT_EFFECT:
            return
        if op.num_results() and op.result(0) in self._known:  # A layer took it as its bias.
            return
        reads = [self._read(value) for value in op.operands_source()]
        results = self._without_running(name, op, reads, given)
        if results is None:
            results = self._emit(name, op, reads, given)
        for value, result in zip(op.results(), results):
            if value.initialized():
                self._known[value] = result
        target = overwritten_value(op)
        if target is not None and name != "share_data":
            if target not in self._known:
                raise Unloadable("it changes a tensor from outside its branch or loop, in place")
            is_read = name != "assign_out" or any(x.id() < op.id() for x in target.all_used_ops())
            if isinstance(self._known[target], Saved) and is_read:
                raise Unloadable("it keeps state in a parameter, from one call to the next")
            if target not in self._aliases:
                self._aliases[target] = [target]
            self._aliases[op.result(0)] = aliases = self._aliases[target]
            for value in aliases:
                self._known[value] = results[0]
            aliases.append(op.result(0))

    def _without_running(
        self, name: str, op: Operation, reads: list[Any], given: dict[str, Any]
    ) -> list[Any] | None:
        if name == "builtin.parameter":
            key = given["parameter_name"]
            self._read_parameters.update([] if op.result(0).use_empty() else [key])
            is_frozen = given.get("stop_gradient") == [True]
            return [Saved(key, self._tensors.arrays[key].shape, is_frozen)]
        if name == "builtin.set_parameter":  # Such as a recurrent layer's dropout state.
            if given["parameter_name"] in self._read_parameters:
                raise Unloadable("it keeps state in a parameter, from one call to the next")
            return []
        if name == "builtin.combine":
            return [reads]
        if name in ("builtin.split", "builtin.slice"):
            return reads[0] if name == "builtin.split" else [reads[0][given["index"]]]
        if name in _COPIES:
            return reads[:1]
        if name not in ("full", "full_int_array", "assign_value", *_RESHAPES):
            return None
        shape, dtype = tuple(op.result(0).shape), op.result(0).dtype.name.lower()
        if name == "full":  # What a loop's own variable starts as has the open sizes of its values.
            shape = tuple(abs(size) for size in given["shape"])
        if name in _RESHAPES:
            is_saved = isinstance(reads[0], Saved) and -1 not in shape
            return [Saved(reads[0].name, shape, reads[0].is_frozen)] if is_saved else None
        if dtype not in np.sctypeDict or (name == "full" and math.prod(shape) > _LARGEST_LITERAL):
            return None
        values = np.array(given.get("value", given.get("values")))
        if name == "full" and dtype.startswith("int"):  # The value is a float, even the largest.
            values = np.array(min(max(int(values), np.iinfo(dtype).min), np.iinfo(dtype).max))
        values = np.full(shape, values.item()) if values.size == 1 else values.reshape(shape)
        return [Literal(values.astype(dtype))]

    def _emit(self, name: str, op: Operation, reads: list[Any], given: dict[str, Any]) -> list[Any]:
        choice = self._decided(reads[0]) if name in ("if", "select_input") else None
        if choice is not None and name == "if":
            branch = list(op.blocks())[not choice]
            self._translate_all(branch.ops)
            return [self._read(value) for value in _yields(op, branch)]
        if choice is not None:
            return [reads[1 + choice]]
        if name in ("if", "while"):
            return self._add_control_flow(name, op, reads)
        if name == "linear_v2":
            flags = {"transpose_x": False, "transpose_y": given.get("transpose_weight", False)}
            return self._add_linear(op, reads, flags)
        if name in MATCHERS:
            facts = given | {"rank": op.operand_source(0).ndim}
            if match := MATCHERS[name](name, reads, facts, self._tensors):
                return self._add_layer(name, op, match, self._take_bias(op, match), given)
        if name == "select_input":
            return self._add(name, [self._as_tensor(x) for x in reads], op.results())
        if not can_run(name):
            raise Unloadable("it is not among the ops that can be loaded")
        return self._add(name, self._arguments(name, op, reads, given), _returned(op))

    def _add_linear(self, op: Operation, reads: list[Any], flags: dict[str, Any]) -> list[Any]:
        """Paddle's CUDA build saves a Linear with its bias as one op."""
        x, weight, bias = reads
        match = MATCHERS["matmul"]("matmul", [x, weight], flags, self._tensors)
        if match and self._tensors.is_weight(bias, 1):
            return self._add_layer("matmul", op, match, bias, flags)
        factors = [self._as_tensor(x), self._as_tensor(weight), *flags.values()]
        (product,) = self._add("matmul", factors, op.results())
        return self._add("add", [product, self._as_tensor(bias)], op.results())

    def _add(
        self, op: str, arguments: list[Any], values: list[Value | None], is_layer: bool = False
    ) -> list[Any]:
        """For each of ``values``, its slot or its list of slots."""
        results: list[Any] = []
        for value in values:
            is_list = value is not None and value.initialized() and value.is_combine()
            count = (
                len(value.type().as_vec_type().as_list()) if value is not None and is_list else 0
            )
            results.append(
                [self._new_slot() for _ in range(count)] if is_list else self._new_slot()
            )
        kept = [result for result, value in zip(results, values) if value is not None]
        numbers = [slot.number for slot in slots_in(kept)]
        self._instructions.append(Instruction(op, arguments, numbers, is_layer))
        return results

    def _arguments(
        self, name: str, op: Operation, reads: list[Any], given: dict[str, Any]
    ) -> list[Any]:
        """As the op's function takes them: operands and then attributes, with settings between."""
        settings, arguments, placed = SETTINGS[name], [], {}
        for key, x in zip(op.get_input_names(), reads):
            if key in settings:
                placed[settings[key][0]] = self._as_setting(x, settings[key][1])
            else:
                arguments.append(self._as_tensor(x, is_stored=name in _ARITHMETIC))
        for key in op.get_attr_names():
            value = given[key]
            is_dtype = isinstance(value, paddle.base.core.DataType)
            arguments.append(
                Dtype(value.name) if is_dtype else Device() if key == "place" else value
            )
        for place in sorted(placed):
            arguments.insert(place, placed[place])
        return arguments

    def _as_setting(self, x: Any, is_list: bool) -> Any:
        if isinstance(x, Literal):
            return x.values.ravel().tolist() if is_list else x.values.item()
        if not isinstance(x, list):
            return Sizes(self._as_tensor(x)) if is_list else self._as_tensor(x)
        items = [self._as_setting(item, False) for item in x]
        return items if all(isinstance(item, Literal) for item in x) else Sizes(Several(items))

    def _as_tensor(self, x: Any, is_stored: bool = False) -> Any:
        """A constant that ``is_stored`` can be folded into a layer. Others keep sizes known."""
        if isinstance(x, list):
            return Several([self._as_tensor(item) for item in x])
        if isinstance(x, Saved):
            return self._store(x)
        if not isinstance(x, Literal):
            return x
        values = x.values
        is_uniform = values.size and (values == values.flat[0]).all()
        if not is_uniform or (is_stored and values.dtype.kind == "f"):
            return self._store(x)
        dtype = Dtype(values.dtype.name.upper())
        arguments = [list(values.shape), values.flat[0].item(), dtype, Device()]
        slot = self._new_slot()
        self._instructions.append(Instruction("full", arguments, [slot.number]))
        return slot

    def _store(self, x: Saved | Literal) -> Stored:
        if x not in self._keys:
            block, tensors = self._block, self._tensors
            key = self._keys[x] = self._claim(x.name if isinstance(x, Saved) else "constant")
            if isinstance(x, Literal):
                block.register_buffer(key, paddle.to_tensor(x.values), persistable=False)
            elif tensors.is_constant(x) or tensors.is_table(x):
                block.register_buffer(key, paddle.to_tensor(tensors.array(x)))
            else:
                block.add_parameter(key, tensors.parameter(x))
        return Stored(self._keys[x])

    def _take_bias(self, op: Operation, match: Match) -> Saved | None:
        """The parameter that is added to the op's result, if nothing else reads that."""
        y = op.result(0)
        readers = y.all_used_ops()
        if match.bias_shape is None or len(readers) != 1 or short_name(readers[0]) != "add":
            return None
        add = readers[0]
        addend = next((x for x in add.operands_source() if not x.is_same(y)), None)
        if addend is None or add.get_parent_block() != op.get_parent_block():
            return None
        shape, wanted = tuple(addend.shape), match.bias_shape
        is_along_channels = shape == (1,) * (len(shape) - len(wanted)) + wanted
        if not (is_along_channels and len(shape) <= y.ndim and _comes_from_the_file(addend)):
            return None
        while (maker := addend.get_defining_op()).name() != "builtin.parameter":
            addend = maker.operand_source(0)
        bias = Saved(maker.str_attr("parameter_name"), shape)
        if self._tensors.is_constant(bias):
            return None
        self._bias_adds[op.id()] = add
        return bias

    def _add_layer(
        self, name: str, op: Operation, match: Match, bias: Saved | None, given: dict[str, Any]
    ) -> list[Any]:
        settings = {key: given[key] for key in sorted(given) if key in op.get_attr_names()}
        reads = [x for x in map(self._read, op.operands_source()) if isinstance(x, Saved)]
        identity = match.weight or op.id(), *reads, bias, repr(settings)
        if identity not in self._layers:  # Otherwise it is one layer that is called again.
            self._layers[identity] = self._claim(_layer_name(match.weight, name))
            self._block.add_sublayer(self._layers[identity], match.build(bias))
        arguments = [self._as_tensor(x) if _has_tensors(x) else x for x in match.arguments]
        # A recurrent layer does not return the dropout state, which its op has in second place.
        values = [op.result(0), None, op.result(2)] if name == "rnn" else [op.result(0)]
        results = self._add(self._layers[identity], arguments, values, is_layer=True)
        if name == "batch_norm":  # It gives its statistics too, for the next call to read.
            results += reads[:2]
        if (add := self._bias_adds.pop(op.id(), None)) is not None:
            self._known[add.result(0)] = results[0]
        return results

    def _add_control_flow(self, name: str, op: Operation, reads: list[Any]) -> list[Any]:
        inner = [x for each in with_inner_ops([op])[1:] for x in operands(each)]
        outer = ValueDict()
        for value in inner:
            if self._is_visible(value):
                for part in self._computed_parts(value):
                    outer[part] = self._read(part)
        captured = list(outer.keys())
        blocks = []
        for block in op.blocks():
            inputs = [*block.args(), *captured]
            translator = Translator(Block(), self._tensors, self)
            blocks.append(
                translator.run(block.ops, inputs, [y for y in _yields(op, block) if y is not None])
            )
        layer = If(*blocks) if name == "if" else While(blocks[0], len(reads) - 1)
        for part in layer.sublayers(include_self=True) if name == "while" else ():
            part.skip_quant = True  # A range for each turn would tie the loop to one length.
        key = self._claim(f"{name}_0")
        self._block.add_sublayer(key, layer)
        arguments = [self._as_tensor(x) for x in (*reads, *outer.values())]
        results = [y if name == "while" or not y.use_empty() else None for y in op.results()]
        return self._add(key, arguments, results, is_layer=True)

    def _is_visible(self, value: Value) -> bool:
        return value in self._known or (self._outer is not None and self._outer._is_visible(value))

    def _computed_parts(self, value: Value) -> list[Value]:
        """What a branch must be given of a value: constants it can hold itself."""
        known = self._read(value)
        if isinstance(known, list) and any(slots_in(known)):
            raise Unloadable("a branch or loop reads a list of tensors from outside")
        return [value] if isinstance(known, Slot) else []


def _yields(op: Operation, block: Any) -> list[Value | None]:
    """Paddle 2's branches give all that they compute, so what nothing reads is left out."""
    values = block.back().operands_source() if block.ops else []
    if short_name(op) == "while":
        return values
    return [None if y.use_empty() else x for x, y in zip(values, op.results())]


def _comes_from_the_file(value: Value) -> bool:
    op = value.get_defining_op()
    while op is not None and short_name(op) in _RESHAPES and -1 not in op.result(0).shape:
        op = op.operand_source(0).get_defining_op()
    if op is None or op.name() != "builtin.parameter":
        return False
    return all(short_name(reader) != "assign_out" for reader in op.result(0).all_used_ops())


def _layer_name(weight: Saved | None, op: str) -> str:
    """``conv2d_3.w_0`` and ``conv1_weights`` are of the layers ``conv2d_3`` and ``conv1``."""
    if weight is None:
        return op
    return re.sub(r"\.w_\d+.*|[._](weights?|scale)$", "", weight.name) or op


def _has_tensors(x: Any) -> bool:
    return isinstance(x, (Saved, Literal)) or (
        isinstance(x, list) and not all(isinstance(item, int) for item in x)
    )


def _returned(op: Operation) -> list[Value | None]:
    """The op's results, with ``None`` for those that its function keeps to itself."""
    hidden = op.get_output_intermediate_status()
    return [None if is_hidden else y for y, is_hidden in zip(op.results(), hidden)]


def _with_frees(
    instructions: list[Instruction], outputs: Several
) -> tuple[tuple[Instruction, ...], set[int]]:
    """Those that the outputs need, each with the slots to free after it, and all their slots."""
    needed, live = {slot.number for slot in slots_in(outputs)}, []
    for step in reversed(instructions):
        if not needed.isdisjoint(step.results):
            reads = {slot.number for slot in slots_in(step.arguments)}
            step.frees = sorted({*reads, *step.results} - needed)
            needed |= reads
            live.append(step)
    return tuple(reversed(live)), needed
