"""``load_inference_model``: a saved inference model as a trainable Layer."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.pir import Operation

from .._checks import first_few
from .._paddle.programs import with_inner_ops
from .endings import before_ending
from .files import find_program, read_configs, read_parameters, read_program
from .model import InferenceModel, Interface
from .operands import Tensors
from .translator import Translator, short_name


def load_inference_model(path: str | os.PathLike[str]) -> nn.Layer:
    """Load a float inference model of Paddle 1, 2 or 3 as an ordinary, trainable Layer.

    The Layer is in eval mode. It takes the file's inputs in order, by name or as a dict, and gives
    its output, or a tuple of several. Its convolutions, Linears and norms are Paddle's own layers,
    named after their weights in the file. Its ``input_spec`` lists the file's inputs, and
    ``export`` keeps those, the outputs' names and the folder's config.

    NMS, top-k and argmax have no gradient. So in ``train()`` mode, a model that ends in one of them
    returns the tensors that go into it, such as a detector's boxes and scores.

    Args:
        path: A folder, a prefix, or the ``.json``, ``.pdmodel`` or ``__model__`` file.

    Examples:
        >>> spec = [paddle.static.InputSpec([None, 1, 28, 28], name="image")]
        >>> paddle.jit.save(paddle.vision.models.LeNet(), "lenet/inference", spec)
        >>> model = load_inference_model("lenet")
        >>> tuple(model(image=paddle.rand([2, 1, 28, 28])).shape)
        (2, 10)
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, got {path!r}.")
    if not paddle.in_dynamic_mode():
        raise RuntimeError("load_inference_model needs dynamic mode. Call paddle.disable_static().")
    file = find_program(Path(path).expanduser())
    with paddle.pir_utils.DygraphPirGuard():
        model = _load(file)
    for layer in model.sublayers(include_self=True):
        layer.training = False  # ``eval()`` would also flip a process-wide flag.
    return model


def _load(file: Path) -> InferenceModel:
    program, saved = read_program(file)
    ops = program.global_block().ops
    everything = with_inner_ops(ops)
    parameters = [op for op in everything if op.name() == "builtin.parameter"]
    _check_is_float(file, everything)
    shapes = {op.str_attr("parameter_name"): list(op.result(0).shape) for op in parameters}
    # A recurrent layer's dropout state has no data outside training, and is not in the file.
    empty = {name: np.zeros((), np.uint8) for name in shapes if "__non_persistable" in name}
    stored = {name: shape for name, shape in shapes.items() if name not in empty}
    try:
        arrays, paths = read_parameters(file, stored, saved)
    except ValueError:
        if not empty:
            raise
        arrays, paths = read_parameters(file, shapes)  # ``export`` stores a byte for it.
    feeds, fetches = _in_order(ops, "data", "feed"), _in_order(ops, "fetch")
    if not feeds or not fetches:
        raise ValueError(
            f"{file} names no inputs or no outputs, so it is not an inference model. Save the "
            "model with paddle.jit.save or paddle.static.save_inference_model."
        )
    model, inputs = InferenceModel(), [op.result(0) for op in feeds]
    translator = Translator(model, Tensors(empty | arrays))
    translator.run(ops, inputs, [op.operand_source(0) for op in fetches])
    if translator.problems:
        listed = first_few((f"{op}: {why}" for op, why in translator.problems.items()), "\n  ", 12)
        raise ValueError(
            f"These ops of {file} cannot be loaded:\n  {listed}\n"
            "Quantize the model's Python code instead, or save it without that part."
        )
    configs = read_configs(file)
    model.interface = Interface(
        tuple(
            (op.str_attr("name"), tuple(x.shape), x.dtype.name.lower())
            for op, x in zip(feeds, inputs)
        ),
        tuple(op.str_attr("name") for op in fetches),
        configs,
        tuple(str(x.resolve()) for x in (file, *paths, *map(file.with_name, configs))),
    )
    model._before_ending = before_ending(model)
    return model


def _in_order(ops: list[Operation], *names: str) -> list[Operation]:
    found = [op for op in ops if short_name(op) in names]
    return sorted(found, key=lambda op: op.attrs().get("col", 0))


def _check_is_float(file: Path, ops: list[Operation]) -> None:
    def is_integer_weight(op: Operation) -> bool:
        is_saved = op.name() == "builtin.parameter"
        return is_saved and op.result(0).dtype.name == "INT8" and op.result(0).ndim > 1

    signs = [short_name(op) for op in ops if "quantize" in op.name()]
    if signs or any(map(is_integer_weight, ops)):
        raise ValueError(
            f"{file} is already quantized: it has {first_few(sorted(set(signs))) or 'int8 weights'}"
            ". Load the float model that it was made from."
        )
