"""Write and run Paddle inference models."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle.autograd.backward_utils import ValueDict
from paddle.base import core

from ..._paddle.programs import Names, building, live_ops
from ..capture import MARKER_ATTRIBUTE, Captured
from ..emitters import PlainEmitter
from ..formats import Format, Probes
from ..lowering import Probe
from ..runners.isolated import run_apart
from .onednn import Avoidance, avoid_onednn_faults


class PaddleFormat(Format):
    """A ``.json`` program of plain ops."""

    program_suffix = ".json"
    runtime = "paddle.inference"
    needs_ascii_path = True

    def __init__(self) -> None:
        self.emitter, self._onednn = PlainEmitter(), True
        self._avoidance = Avoidance.KNOWN_FAULTS

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        self._captured, self._prefix = captured, path
        return save_paddle(captured, path, stamp=self.stamp, avoidance=self._avoidance)

    def write_more_plainly(self) -> bool:
        if self._avoidance is Avoidance.ALL:
            return False
        self._avoidance = Avoidance(self._avoidance + 1)
        ops = "its ops" if self._avoidance is Avoidance.ALL else "the ops in its branches and loops"
        self.remark = (
            f"paddle.inference fails on this model under oneDNN, its default, so {ops} compute in "
            "double precision, which is slow. For speed, export to .onnx."
        )
        return True

    def is_right_unoptimised(self, is_right: Callable[[], bool]) -> bool:
        self._onednn = False
        try:
            return is_right()
        finally:
            self._onednn = True

    @property
    def parameters(self) -> dict[str, ndarray]:
        ops = live_ops(self._captured.program, self._captured.outputs)
        return {name: self._captured.parameters[name] for name in _parameter_names(ops)}

    def write_with(self, parameters: dict[str, ndarray]) -> None:
        """Write again, with those of a program that shares the file of parameters."""
        own = self.parameters
        unused = {name: values for name, values in parameters.items() if name not in own}
        save_paddle(self._captured, self._prefix, unused, self.stamp, self._avoidance)

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return run_paddle(self._prefix, feeds, self._onednn)

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        captured, prefix = self._captured, self._prefix.parent / "probed" / "model"
        live = {op.id() for op in live_ops(captured.program, captured.outputs)}
        values = {key: y for key, (_, y) in probes.items() if y.get_defining_op().id() in live}
        probed = dataclasses.replace(captured, outputs=[*captured.outputs, *values.values()])
        save_paddle(probed, prefix, avoidance=self._avoidance)
        results, count = run_paddle(prefix, feeds, self._onednn), len(captured.outputs)
        return results[:count], dict(zip(values, results[count:]))


def _parameter_names(ops: list[Any]) -> list[str]:
    return [op.str_attr("parameter_name") for op in ops if op.name() == "builtin.parameter"]


def save_paddle(
    captured: Captured,
    prefix: str | os.PathLike[str],
    unused: dict[str, ndarray] | None = None,
    stamp: str = "",
    avoidance: Avoidance = Avoidance.KNOWN_FAULTS,
) -> list[Path]:
    """Write the program and its parameters, each in its own dtype, and return the files."""
    program_path, parameters_path = _paths(prefix)
    program = _inference_program(captured)
    avoid_onednn_faults(program, avoidance)
    values = captured.parameters | (unused or {})
    for name, array in (unused or {}).items():  # A loader refuses a file that holds more.
        with building(program):
            zeros = paddle.nn.initializer.Constant(0)
            paddle.pir.core.create_parameter(array.dtype, array.shape, name, initializer=zeros)
    names = _parameter_names(program.global_block().ops)
    program_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        core.serialize_pir_program(program, str(program_path))
    except TypeError:  # Paddle 3.0 has no default for the format's version.
        core.serialize_pir_program(program, str(program_path), pir_version=1)
    if stamp:  # Paddle's reader passes over an entry that it does not know.
        head, entry = b'"base_code":{', f'"note":{json.dumps(stamp)},'.encode()
        program_path.write_bytes(program_path.read_bytes().replace(head, head + entry, 1))
    if not names:
        # paddle.jit.load fails on a parameter file that the program has no use for.
        parameters_path.unlink(missing_ok=True)
        return [program_path]
    save_parameters({name: values[name] for name in names}, parameters_path)
    return [program_path, parameters_path]


def save_parameters(parameters: dict[str, ndarray], path: Path) -> None:
    names = sorted(parameters)  # As the loaders expect them.
    tensors = [_dense_tensor(parameters[name]) for name in names]
    overwrite, as_float16, to_memory = True, False, False
    core.save_combine_func(tensors, names, str(path), overwrite, as_float16, to_memory)


def run_paddle(
    prefix: str | os.PathLike[str], feeds: list[np.ndarray], onednn: bool = True
) -> list[np.ndarray]:
    """Run a saved model with ``paddle.inference`` on the CPU."""
    files = [os.path.abspath(path) for path in _paths(prefix)]
    return run_apart("paddle", files, [np.asarray(feed) for feed in feeds], onednn)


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
    with building(program):
        named = ValueDict()
        for value in inputs:
            named[value] = value
        names = itertools.chain(captured.output_names, itertools.repeat("probe"))
        for index, output in enumerate(outputs):
            # The predictor knows a value by one name, so an input or a repeated output is copied.
            # It would merge equal copies, hence the chain, and under oneDNN it mishandles assign.
            value = paddle.tile(named[output], [1] * output.ndim) if output in named else output
            named[output] = value
            name = taken.claim(next(names))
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
