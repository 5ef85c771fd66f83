"""Write and run Paddle inference models."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import paddle
from paddle.autograd.backward_utils import ValueDict
from paddle.base import core

from paddle_qat._export.capture import MARKER_ATTRIBUTE, Captured, Names, live_ops
from paddle_qat._export.predictor import predict


def save_paddle(captured: Captured, prefix: str | os.PathLike[str]) -> list[Path]:
    """Write the program and its parameters, each in its own dtype, and return the files."""
    program_path, parameters_path = _paths(prefix)
    program = _inference_program(captured)
    # The loaders expect the parameters in the order of their names.
    names = sorted(
        op.str_attr("parameter_name")
        for op in program.global_block().ops
        if op.name() == "builtin.parameter"
    )
    tensors = [_dense_tensor(captured.parameters[name]) for name in names]
    program_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        core.serialize_pir_program(program, str(program_path))
    except TypeError:  # Paddle 3.0 has no default for the format's version.
        core.serialize_pir_program(program, str(program_path), pir_version=1)
    if not tensors:
        # paddle.jit.load fails on a parameter file that the program has no use for.
        parameters_path.unlink(missing_ok=True)
        return [program_path]
    overwrite, as_float16, to_memory = True, False, False
    core.save_combine_func(tensors, names, str(parameters_path), overwrite, as_float16, to_memory)
    return [program_path, parameters_path]


def run_paddle(
    prefix: str | os.PathLike[str], feeds: list[np.ndarray], onednn: bool = True
) -> list[np.ndarray]:
    """Run a saved model with ``paddle.inference`` on the CPU."""
    return predict(_paths(prefix), [np.asarray(feed) for feed in feeds], onednn)


def run_loaded(prefix: str | os.PathLike[str], feeds: list[np.ndarray]) -> list[np.ndarray]:
    """Run a saved model with ``paddle.jit.load``."""
    outputs = paddle.jit.load(os.fspath(prefix))(*map(paddle.to_tensor, feeds))
    return [y.numpy() for y in paddle.utils.flatten(outputs)]


def _paths(prefix: str | os.PathLike[str]) -> tuple[Path, Path]:
    return Path(f"{os.fspath(prefix)}.json"), Path(f"{os.fspath(prefix)}.pdiparams")


def _inference_program(captured: Captured) -> paddle.static.Program:
    # Paddle's save_inference_model would go through the global scope, refuse unused inputs and
    # drop in-place writes.
    copies = paddle.pir.IrMapping()
    program = captured.program.clone(copies)
    outputs = [_unmarked(copies.look_up(value)) for value in captured.outputs]
    inputs = [copies.look_up(value) for value in captured.inputs]
    block = program.global_block()
    for op in block.ops:
        if op.has_attr(MARKER_ATTRIBUTE):
            op.result(0).replace_all_uses_with(op.operand_source(0))
    live = {op.id() for op in live_ops(program, inputs + outputs)}
    for op in reversed(block.ops):
        if op.id() not in live:
            block.remove_op(op)
    taken = Names([*captured.input_names, *captured.parameters])
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
        named = ValueDict()
        for value in inputs:
            named[value] = value
        for index, output in enumerate(outputs):
            # The predictor knows a value by one name, so an input or a repeated output is copied.
            # It would merge equal copies, hence the chain, and under oneDNN it mishandles assign.
            value = paddle.tile(named[output], [1] * output.ndim) if output in named else output
            named[output] = value
            name = taken.claim(f"output_{index}")
            paddle._pir_ops.fetch(value, name, index).persistable = True
    return program


def _unmarked(value: paddle.pir.Value) -> paddle.pir.Value:
    while value.get_defining_op().has_attr(MARKER_ATTRIBUTE):
        value = value.get_defining_op().operand_source(0)
    return value


def _dense_tensor(array: np.ndarray) -> core.DenseTensor:
    tensor = core.DenseTensor()
    tensor.set(array, paddle.CPUPlace())
    return tensor
