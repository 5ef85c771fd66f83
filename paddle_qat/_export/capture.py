"""Trace a model into a PIR program, leaving the model as it was."""

from __future__ import annotations

import bisect
import inspect
import itertools
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.autograd import PyLayer, PyLayerContext
from paddle.autograd.backward_utils import ValueDict
from paddle.base import variable_index
from paddle.base.framework import EagerParamBase
from paddle.jit.dy2static.program_translator import (
    ProgramTranslator,
)
from paddle.jit.dy2static.py_layer import StaticPyLayer
from paddle.nn.functional import pooling
from paddle.pir import Operation, Value
from paddle.pir.core import _convert_into_value
from paddle.static import InputSpec
from paddle.vision.models import shufflenetv2

from .._paddle.attributes import set_own
from .._paddle.builds import as_the_cpu_build
from .._paddle.compiling import remove_to_static
from .._paddle.programs import Names, building, with_inner_ops
from .._paddle.replacing import Replacement, replaced
from .._paddle.snapshot import temporary_eval
from .._paddle.structure import read_only_array
from .outputs import name_outputs

try:
    from paddle.jit.dy2static import parameter_recorder
except ImportError:  # Where Paddle 3.0 has it.
    from paddle.jit.pir_dy2static import parameter_recorder

MARKER_ATTRIBUTE = "paddle_qat_marker"

_MOST_LINES, _WIDEST_LINE = 12, 200

_ATTRIBUTE_HOOKS = ("__getattr__", "__getattribute__", "__setattr__")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OPERATORS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem")),
    "clone",
    "contiguous",
    "detach",
)


class CaptureError(RuntimeError):
    """The model cannot be traced into a static program."""


class Marker:
    """An identity that can be found again in the captured program by its ``key``."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.key = f"marker_{next(self._numbers)}"

    @paddle.jit.not_to_static
    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        if paddle.in_dynamic_mode():
            return x
        # Unlike a product with a named parameter, a labelled copy suits every dtype and shape.
        marked = paddle.assign(_convert_into_value(x))
        marked.get_defining_op().set_str_attr(MARKER_ATTRIBUTE, self.key)
        return marked


@dataclass(frozen=True)
class Captured:
    """A traced model. Its inputs are flat, in ``paddle.utils.flatten`` order."""

    program: paddle.static.Program
    inputs: list[Value]
    input_names: list[str]
    outputs: list[Value]
    output_names: list[str]
    output_places: list[int]
    """Where each output is among the flattened tensors that the model returns."""
    parameters: dict[str, np.ndarray]
    layers: dict[int, str]

    def in_order(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """The model's flattened outputs, as the file lists them."""
        is_whole = len(outputs) == len(self.outputs)
        return [outputs[place] for place in self.output_places] if is_whole else outputs

    def layer_of(self, op: Operation) -> str:
        """The dotted name of the innermost layer that created ``op``; the root's is empty."""
        return self.layers[op.id()]


def op_name(op: Operation) -> str:
    return op.name().removeprefix("pd_op.")


def capture(
    model: nn.Layer, input_spec: Sequence[Any], output_names: Sequence[str] | None = None
) -> Captured:
    """Trace ``model(*input_spec)`` in eval mode, with its hooks."""
    if not paddle.in_dynamic_mode():
        raise CaptureError("Export needs dynamic mode: call paddle.disable_static() first.")
    arguments = [input_spec] if isinstance(input_spec, InputSpec) else input_spec
    if not isinstance(arguments, (list, tuple)):
        raise TypeError(
            f"input_spec must be a list with one entry for each argument of forward, such as "
            f"[InputSpec([None, 3, 224, 224])], not {type(input_spec).__name__}."
        )
    with temporary_eval(model), _static_functions_inlined(model):
        specs = _named_specs(model, arguments)
        log = _LayerLog(model)
        try:
            with _tracer_repaired(), as_the_cpu_build():
                traced = _trace(model, arguments, specs)
        except Exception as error:
            raise CaptureError(_explain(error, log.failed_layer)) from error
        parameters = _parameter_values(*traced.parameters)
    outputs = [output for output in paddle.utils.flatten(traced.outputs) if output is not None]
    strays = sorted({type(output).__name__ for output in outputs if not isinstance(output, Value)})
    if strays or not outputs:
        raise CaptureError(
            f"An exported model must return only tensors, but forward returned "
            f"{', '.join(strays) or 'nothing'}. Wrap it in a layer that picks the tensors."
        )
    ops = with_inner_ops(traced.main_program.global_block().ops)
    for op in ops:
        if op.name() == "pd_op.transpose":
            _complete_order(op)
    places = name_outputs(traced.outputs, output_names, [spec.name for spec in specs])
    return Captured(
        program=traced.main_program,
        inputs=paddle.utils.flatten(traced.inputs),
        input_names=[spec.name for spec in specs],
        outputs=[outputs[place] for place in places.values()],
        output_names=list(places),
        output_places=list(places.values()),
        parameters=parameters,
        layers={op.id(): log.layer_of(op) for op in ops},
    )


def _complete_order(transpose: Operation) -> None:
    """Eager mode leaves in place the axes that an order is too short for. A program fails."""
    order, rank = transpose.attrs()["perm"], transpose.operand_source(0).ndim
    if len(order) == rank:
        return
    # No setter makes an attribute of this type, so it is copied from a throwaway op.
    scratch = paddle.static.Program()
    with building(scratch):
        whole = paddle.zeros([1] * rank).transpose([*order, *range(len(order), rank)])
    transpose.copy_attrs_from(whole.get_defining_op())


def _trace(model: nn.Layer, arguments: Sequence[Any], specs: list[InputSpec]) -> Any:
    @paddle.jit.not_to_static
    def call_model(inputs: list[Value]) -> Any:
        remaining = iter(inputs)
        leaves = [
            next(remaining) if isinstance(leaf, InputSpec) else _convert_into_value(leaf)
            for leaf in paddle.utils.flatten(arguments)
        ]
        program = paddle.static.default_main_program()
        try:
            # Calling the layer, where to_static(model) calls its forward, runs the root's hooks.
            outputs = paddle.jit.dy2static.Call(model)(
                *paddle.utils.pack_sequence_as(arguments, leaves)
            )
        except BaseException:
            # Paddle keeps these by the program's address, where a later program could find them.
            parameter_recorder._global_parameter_recorder.pop(program)
            parameter_recorder._global_inplace_map.pop(program)
            raise
        return paddle.utils.map_structure(_convert_into_value, outputs)

    return paddle.jit.to_static(
        call_model, input_spec=[specs], full_graph=True, backend=None
    ).concrete_program


def _explain(error: Exception, layer: str) -> str:
    place = f" in layer {layer!r}" if layer else ""
    return (
        f"Tracing the model failed{place}: {type(error).__name__}: {_shortened(error)}\n"
        "Hint: check that input_spec matches the arguments, shapes and dtypes of forward, and "
        "that forward computes with Paddle ops only: tensors hold no data while it is traced, "
        "so .numpy() and the like cannot work."
    )


def _shortened(error: Exception) -> str:
    """Paddle puts the whole stack in front of the cause."""
    lines = [
        line.rstrip()[:_WIDEST_LINE] for line in str(error).strip().splitlines() if line.strip()
    ]
    return "\n".join(lines if len(lines) <= _MOST_LINES else ["...", *lines[-_MOST_LINES:]])


@contextmanager
def _static_functions_inlined(model: nn.Layer) -> Iterator[None]:
    """Make ``to_static`` functions run as plain ones: they refuse to be called inside a trace."""
    remove_to_static(model)
    translator = ProgramTranslator()
    was_enabled = translator.enable_to_static
    translator.enable(False)
    try:
        yield
    finally:
        translator.enable(was_enabled)


@contextmanager
def _tracer_repaired() -> Iterator[None]:
    """Mend the faults of Paddle's tracing, for the length of one trace."""
    recorder, tensors = parameter_recorder._global_parameter_recorder, ValueDict()
    replacements: list[Replacement] = [
        *(
            (cls, name, _taking_eager_tensors(name, vars(cls)[name]))
            for cls in (paddle.Tensor, Value)
            for name in _OPERATORS
            if name in vars(cls)
        ),
        *_behind_indexing(),
        (recorder, "get", _with_distinct_names(recorder.get, tensors)),
        (paddle.jit.dy2static, "IfElse", _deciding_on_constants(tensors)),
        (paddle.jit.dy2static, "Call", _sparing_attribute_hooks(paddle.jit.dy2static.Call)),
        # It lists the whole program at each layer, only to label ops.
        (nn.layer.layers, "name_struct", lambda _: nullcontext()),
        (traceback, "extract_stack", _without_stacks(traceback.extract_stack)),
        (PyLayer, "apply", classmethod(_apply_inline)),
        (StaticPyLayer, "apply", property(lambda self: self.dyfunc_self.apply)),
        # ShuffleNet's own version reshapes with x.shape, which is -1 for a dynamic height or width.
        (shufflenetv2, "channel_shuffle", nn.functional.channel_shuffle),
        (pooling, "_unpool_output_size", _with_open_sizes(pooling._unpool_output_size)),
    ]
    with replaced(replacements), warnings.catch_warnings():
        # Paddle's own ``zeros_like`` asks a traced tensor where it is, and is warned for it.
        warnings.filterwarnings("ignore", "Tensor do not have 'place' interface")
        yield


def _with_open_sizes(unpooled_size: Callable[..., Any]) -> Callable[..., Any]:
    """Paddle works out the size of an unpooling from -1, where a size is dynamic."""

    def size(x: Value, kernel: Any, strides: Any, paddings: Any, given: Any) -> Any:
        if min(x.shape[2:]) >= 0:
            return unpooled_size(x, kernel, strides, paddings, given)
        if given is not None:
            return list(given[-len(kernel) :])
        if len(kernel) == 3:  # That op takes no tensors.
            return [-1] * 3
        sizes = (paddle.shape(x)[axis] for axis in (2, 3))
        return [(n - 1) * s + k - 2 * p for n, k, s, p in zip(sizes, kernel, strides, paddings)]

    return size


def _sparing_attribute_hooks(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Rewritten, a config's ``__getattribute__`` calls itself without end."""

    def convert_others(function: Any) -> Any:
        is_hook = inspect.ismethod(function) and function.__name__ in _ATTRIBUTE_HOOKS
        return function if is_hook else convert(function)

    return convert_others


def _without_stacks(extract_stack: Callable[..., Any]) -> Callable[..., Any]:
    """Paddle labels each op with the whole Python stack, which takes half of a trace's time."""
    tracer = threading.get_ident()

    def extract(*args: Any, **kwargs: Any) -> Any:
        if args or kwargs or threading.get_ident() != tracer:
            return extract_stack(*args, **kwargs)
        return traceback.StackSummary()

    return extract


def _lifted(item: Any) -> Any:
    return tuple(map(_lifted, item)) if isinstance(item, tuple) else _convert_into_value(item)


def _behind_indexing() -> list[Replacement]:
    """Python 3.13.0 may go on calling a ``__getitem__`` that was replaced. These are below it."""
    parse, eager = variable_index.parse_index, paddle.Tensor._getitem_dygraph
    return [
        (variable_index, "parse_index", lambda x, indices: parse(x, _lifted(indices))),
        (paddle.Tensor, "_getitem_dygraph", _taking_eager_tensors("__getitem__", eager)),
    ]


def _taking_eager_tensors(name: str, operator: Callable[..., Any]) -> Callable[..., Any]:
    """Paddle turns eager tensors into constants only in the code that it rewrites.

    In hooks, lambdas and ``not_to_static`` functions, ``tensor * value`` is a segmentation fault.
    """

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            return operator(self, *args, **kwargs)
        if isinstance(self, Value):
            return operator(self, *_lifted(args), **kwargs)
        return getattr(_lifted(self), name)(*args, **kwargs)

    return method


def _deciding_on_constants(tensors: ValueDict) -> Callable[..., Any]:
    """An ``if`` on a parameter has one answer for good, so only that branch is traced."""
    if_else = paddle.jit.dy2static.IfElse

    def decide(condition: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(condition, Value) and condition in tensors:
            condition = tensors[condition]
        if isinstance(condition, paddle.Tensor):
            condition = bool(condition.numpy().item())
        return if_else(condition, *args, **kwargs)

    return decide


def _with_distinct_names(record: Callable[..., Value], tensors: ValueDict) -> Callable[..., Value]:
    """Programs know tensors by name, and those of an unpickled model can clash with new ones."""
    names: dict[int, str] = {}
    taken = Names()

    def record_renamed(program: paddle.static.Program, tensor: paddle.Tensor) -> Value:
        own_name = tensor.name
        if id(tensor) not in names:
            names[id(tensor)] = taken.claim(own_name or "constant")
        tensor.name = names[id(tensor)]
        # For each new parameter Paddle copies all that the startup program has, so it gets none.
        startup = paddle.pir.core.switch_startup_program(paddle.pir.Program())
        try:
            value = record(program, tensor)
            tensors[value] = tensor
            return value
        finally:
            paddle.pir.core.switch_startup_program(startup)
            tensor.name = own_name

    return record_renamed


@paddle.jit.not_to_static
def _apply_inline(py_layer: type[PyLayer], *args: Any, **kwargs: Any) -> Any:
    """A ``PyLayer`` as the ops of its forward: Paddle would hide them in an op with a backward."""
    if paddle.in_dynamic_mode():
        return super(PyLayer, py_layer).apply(*args, **kwargs)
    return paddle.jit.dy2static.Call(py_layer.forward)(PyLayerContext(), *args, **kwargs)


def _named_specs(model: nn.Layer, arguments: Sequence[Any]) -> list[InputSpec]:
    """Flat copies of the specs, each with a name of its own."""
    names = [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    names += [f"input_{index}" for index in range(len(names), len(arguments))]
    found = [
        pair for name, argument in zip(names, arguments) for pair in _specs_by_path(argument, name)
    ]
    if not found:
        raise ValueError("input_spec holds no InputSpec: give one for each tensor input.")
    given = [spec.name for _, spec in found if spec.name]
    taken = Names(given)
    if len(set(given)) < len(given):
        raise ValueError(f"The names in input_spec must differ, but they are {given}.")
    return [
        InputSpec(spec.shape, spec.dtype, spec.name or taken.claim(path), stop_gradient=True)
        for path, spec in found
    ]


def _specs_by_path(structure: Any, path: str) -> Iterator[tuple[str, InputSpec]]:
    if isinstance(structure, InputSpec):
        yield path, structure
    elif isinstance(structure, dict):
        for key in sorted(structure):  # The order of ``flatten``.
            yield from _specs_by_path(structure[key], f"{path}_{key}")
    elif isinstance(structure, (list, tuple)):
        for index, item in enumerate(structure):
            yield from _specs_by_path(item, f"{path}_{index}")


def _parameter_values(tensors: list[paddle.Tensor], values: list[Value]) -> dict[str, np.ndarray]:
    arrays = {}
    for tensor, value in zip(tensors, values):
        value.persistable = True
        if not tensor._is_initialized():  # A recurrent layer's dropout state, outside training.
            arrays[value.name] = np.zeros((), np.uint8)
        else:
            is_weight = isinstance(tensor, EagerParamBase) and tensor.ndim > 1
            arrays[value.name] = read_only_array(tensor) if is_weight else tensor.numpy()
    return arrays


class _LayerLog:
    """Which layer was running when each op was made. Use it inside ``temporary_eval``."""

    def __init__(self, model: nn.Layer) -> None:
        self.failed_layer = ""
        self._running = [""]
        # Op ids only grow, so each entry covers the ops up to the next one.
        self._first_ids = [0]
        self._names = [""]
        for name, layer in model.named_sublayers():
            # This method runs the hooks as well as forward.
            set_own(layer, _dygraph_call_func=self._logged(name, layer._dygraph_call_func))

    def layer_of(self, op: Operation) -> str:
        return self._names[bisect.bisect_right(self._first_ids, op.id()) - 1]

    def _logged(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def logged_call(*args: Any, **kwargs: Any) -> Any:
            self._running.append(name)
            self._note_switch()
            try:
                return call(*args, **kwargs)
            except Exception:
                self.failed_layer = self.failed_layer or name
                raise
            finally:
                self._running.pop()
                self._note_switch()

        return logged_call

    def _note_switch(self) -> None:
        block = paddle.pir.get_current_insertion_point().block()
        # In a branch that is still empty, only a new op tells which id comes next.
        last_op = paddle.full([], 0).get_defining_op() if block.empty() else block.back()
        self._first_ids.append(_last_id(last_op) + 1)
        self._names.append(self._running[-1])


def _last_id(op: Operation) -> int:
    """The ops inside one are made after it."""
    return max(each.id() for each in with_inner_ops([op]))
