"""Finding and replacing tensors in the nested arguments and results of a layer."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Union

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

Path = tuple[Union[int, str], ...]


def is_float_tensor(value: Any) -> bool:
    if not isinstance(value, (paddle.Tensor, paddle.pir.Value)):
        return False
    return value.dtype == paddle.float32 or paddle.is_floating_point(value)


def made_by(name: str, y: Any) -> Any:
    """``y``, labelled with the layer or op that made it."""
    if isinstance(y, Tensor):
        vars(y)["_paddle_qat_maker_name"] = name
    return y


def maker_of(x: Any) -> str | None:
    return vars(x).get("_paddle_qat_maker_name") if isinstance(x, Tensor) else None


def has_data(x: Tensor) -> bool:
    """A recurrent layer's dropout state has none outside training."""
    return x._is_initialized()


def as_array(x: Tensor) -> ndarray:
    """Floats come as float32: NumPy has no bfloat16."""
    return (x.detach().astype("float32") if paddle.is_floating_point(x) else x).numpy()


def read_only_array(x: Tensor) -> ndarray:
    """Without a copy where that is possible, so use it only while ``x`` stays as it is."""
    if not (x.dtype == paddle.float32 and x.place.is_cpu_place() and x.is_contiguous()):
        return x.numpy()
    view = np.from_dlpack(x.detach())
    view.flags.writeable = False
    return view


def _with_items(container: Any, items: dict[Any, Any]) -> Any:
    if all(container[key] is value for key, value in items.items()):
        return container
    if isinstance(container, tuple):
        values = [items.get(index, value) for index, value in enumerate(container)]
        is_named = hasattr(container, "_fields")
        return type(container)(*values) if is_named else type(container)(values)
    changed = copy.copy(container)
    for key, value in items.items():
        changed[key] = value
    return changed


def map_leaves(
    structure: Any,
    function: Callable[[Path, Any], Any],
    containers: tuple[type, ...] = (tuple, list, dict),
    path: Path = (),
) -> Any:
    """``structure`` with each leaf replaced. A container whose leaves all stay is not copied."""
    if not isinstance(structure, containers):
        return function(path, structure)
    nested: Any = structure
    keys = nested if isinstance(nested, dict) else range(len(nested))
    return _with_items(
        nested, {key: map_leaves(nested[key], function, containers, (*path, key)) for key in keys}
    )


def tensors_in(structure: Any, path: Path = ()) -> dict[Path, Tensor]:
    # No inner function: one that calls itself is a cycle, which would keep the tensors alive.
    if isinstance(structure, Tensor):
        return {path: structure}
    if hasattr(structure, "__dataclass_fields__") and not isinstance(structure, dict):
        structure = dict(vars(structure))
    if not isinstance(structure, (tuple, list, dict)):
        return {}
    items = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return {at: x for key, item in items for at, x in tensors_in(item, (*path, key)).items()}


def copied(structure: Any) -> Any:
    """For a model that may write into its input."""
    return map_leaves(structure, lambda _, x: x.clone() if isinstance(x, Tensor) else x)


def replace_at(structure: Any, path: Path, function: Callable[[Tensor], Tensor]) -> Any:
    """Replace the float tensor at ``path``. There may be none: inputs can be optional."""
    if not path:
        return function(structure) if is_float_tensor(structure) else structure
    key = path[0]
    if isinstance(structure, (tuple, list)):
        present = isinstance(key, int) and key < len(structure)
    else:
        present = isinstance(structure, dict) and key in structure
    if not present:
        return structure
    return _with_items(structure, {key: replace_at(structure[key], path[1:], function)})


def forward_signature(layer: nn.Layer) -> inspect.Signature:
    """The signature of the ``forward`` that the user wrote, also behind a wrapper."""
    if isinstance(getattr(type(layer), "input_signature", None), property):  # A loaded model's.
        return layer.input_signature
    float_class = getattr(type(layer), "_float_class", None)
    forward = float_class.forward.__get__(layer, float_class) if float_class else layer.forward
    return inspect.signature(getattr(forward, "dygraph_function", forward))


def positional_names(layer: nn.Layer) -> tuple[str, ...]:
    parameters = forward_signature(layer).parameters.values()
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return tuple(p.name for p in positional if p.name != "self")


def as_tensors(structure: Any) -> Any:
    """``structure`` with its arrays as tensors; float64 ones take Paddle's default dtype."""

    def convert(_: Path, value: Any) -> Any:
        if isinstance(value, Mapping):
            return as_tensors(dict(value))
        if type(value).__module__ != "numpy" or not getattr(value, "ndim", 0):
            return value
        is_double = value.dtype == "float64"
        return paddle.to_tensor(value, paddle.get_default_dtype() if is_double else None)

    return map_leaves(structure, convert)


def as_arguments(layer: nn.Layer, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """How to call ``layer`` on ``inputs``: one input, a sequence of them, or a dict of keywords.

    A dict that does not name the parameters of ``forward`` is itself the one input, and so is a
    sequence that is too long for them.
    """
    inputs = as_tensors(inputs)
    signature = forward_signature(layer)
    args: tuple[Any, ...] = (inputs,)
    kwargs: dict[str, Any] = {}
    if isinstance(inputs, dict):
        args, kwargs = (), inputs
    elif isinstance(inputs, (tuple, list)):
        args = tuple(inputs)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return (inputs,), {}
    return args, kwargs


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The arguments of a call, for an error message."""

    def describe(_: Path, value: Any) -> Any:
        return list(value.shape) if isinstance(value, Tensor) else type(value).__name__

    return ", ".join(str(map_leaves(value, describe)) for value in (*args, *kwargs.values()))


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The input of a layer that takes one, whether it came by position or by keyword."""
    return args[0] if args else next(iter(kwargs.values()))
