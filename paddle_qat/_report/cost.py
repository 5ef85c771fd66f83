"""AQT's cost model, on the multiplications that a forward pass really makes."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from paddle import Tensor, nn

from .._calibration.batches import Arguments
from .._checks import shown
from .._paddle.hooks import temporary_hooks
from .._paddle.interception import OpCall
from .._paddle.layers import conv_settings
from .._paddle.overrides import original, overriding
from .._paddle.structure import tensors_in
from .._runtime.op_specs import OpQuantSpec
from .._runtime.ports import has_ports, ports_of
from .._runtime.site import Site
from ..wrappers._catalog import wrapper_for
from ..wrappers._dense import ConvolutionWrapper, QuantizedLinear, TransposeWrapper
from ..wrappers._embedding import QuantizedEmbedding
from ..wrappers._functional import functional_op
from ..wrappers._interceptor import OpInterceptor
from ..wrappers._parallel import ParallelWrapper
from ..wrappers._recurrent import cells_of, fused_cells
from .inventory import FLOAT_BITS, Weight, activation_sites, bits_of, steps_of, weights_of
from .probing import after_each_call

_KINDS = ("compute", "linear_compute", "memory")


class _Product(NamedTuple):
    layer: str
    part: str
    input_bits: int
    weight_bits: int
    """Of the second operand, where both are activations."""


class CostCounter:
    def __init__(self, layers: dict[str, nn.Layer]) -> None:
        self._layers = layers
        self._weights = {name: weights_of(layer) for name, layer in layers.items()}
        self._names = {id(layer): name for name, layer in layers.items()}
        self._multiplications: Counter[_Product] = Counter()
        self._called: set[str] = set()
        self._examples = 0
        self._values: Counter[OpQuantSpec] = Counter()

    @contextmanager
    def counting(self, call: Arguments) -> Iterator[None]:
        """Count the pass that is made in this context."""
        first = next((x for x in tensors_in(call).values() if x.ndim), None)
        is_one_vector = first is None or (first.ndim == 1 and first.is_floating_point())
        self._examples += 1 if first is None or is_one_vector else first.shape[0]
        layers = self._layers
        # ``attend`` is no call of the layer, so no hook sees it.
        heads = {
            layer: functools.partial(self._attend, name, layer)
            for name, layer in layers.items()
            if isinstance(layer, QuantizedEmbedding)
        }
        hosts = {
            layer: {step: functools.partial(self._count_op, name, step) for step in steps}.get
            for name, layer in layers.items()
            if isinstance(layer, OpInterceptor) and (steps := steps_of(layer))
        }
        with (
            temporary_hooks() as handles,
            overriding("_attend", heads),
            overriding("_stand_in_for", hosts),
        ):
            for name, layer in layers.items():
                if isinstance(layer, nn.MultiHeadAttention):
                    count = self._count_attention
                elif functional_op(layer) == "matmul" and layer not in hosts:
                    count = self._count_matmul
                elif self._weights[name] or cells_of(layer):
                    count = self._count_weights
                else:
                    continue
                handles += after_each_call(layer, functools.partial(count, name))
            yield

    def _count_op(
        self,
        name: str,
        step: OpQuantSpec,
        call: OpCall,
        operands: list[Any],
        compute: Callable[[], Tensor],
    ) -> Tensor:
        y = compute()
        self._values[step] += math.prod(y.shape)
        if step.op == "matmul":
            is_transposed = bool(call.options.get("transpose_x", (*call.attributes, False)[0]))
            part = step.name.rpartition(".")[2]
            self._add_matmul(name, part, step.sources, operands[0], is_transposed, y)
        return y

    def values_per_example(self, step: OpQuantSpec) -> float:
        return _tidy(self._values[step] / max(self._examples, 1))

    def _count_weights(self, name: str, layer: nn.Layer, args: Any, kwargs: Any, y: Any) -> None:
        self._called.add(name)
        x, y = (next(iter(tensors_in(s).values()), None) for s in ((args, kwargs), y))
        if x is None or y is None:
            return
        for weight in self._weights[name]:
            self._add(name, weight, _input_site(layer, weight.name), _uses_of_a_weight(layer, x, y))
        for index, cell in enumerate(fused_cells(layer)):
            cell_name = self._names[id(cell)]
            self._called.add(cell_name)
            for weight in self._weights[cell_name]:
                # Inside the fused op, only the first layer's input is on a grid.
                is_first = index < layer.num_directions and weight.name == "weight_ih"
                source = _input_site(layer, weight.name) if is_first else None
                self._add(cell_name, weight, source, math.prod(x.shape[:-1]))

    def _add(self, name: str, weight: Weight, source: Site | None, uses: int) -> None:
        product = _Product(name, weight.name, bits_of(source), bits_of(weight.site))
        self._multiplications[product] += uses * weight.size

    def _attend(self, name: str, table: nn.Layer, args: Any, kwargs: Any) -> Tensor:
        source = table._sub_layers.get("input_site_query")
        weight = self._weights[name][0]._replace(name="attend")
        self._add(name, weight, source, math.prod(args[0].shape[:-1]))
        return original(table, "_attend")(args, kwargs)

    def _count_matmul(self, name: str, layer: nn.Layer, args: Any, kwargs: Any, y: Tensor) -> None:
        given = dict(zip(("x", "y", "transpose_x"), args)) | kwargs
        call = ports_of(layer).current if has_ports(layer) else None
        found = {} if call is None else dict(call.inputs) | (call.operands or {})
        sites = found.get((0,)), found.get((1,))
        self._add_matmul(name, "matmul", sites, given["x"], bool(given.get("transpose_x")), y)

    def _add_matmul(
        self, name: str, part: str, sites: Any, left: Tensor, is_transposed: bool, y: Tensor
    ) -> None:
        contracted = left.shape[-2 if is_transposed and left.ndim > 1 else -1]
        product = _Product(name, part, *map(bits_of, sites))
        self._multiplications[product] += math.prod(y.shape) * contracted

    def _count_attention(self, name: str, layer: nn.Layer, args: Any, kwargs: Any, y: Any) -> None:
        given = dict(zip(("query", "key", "value", "attn_mask", "cache"), args))
        given |= kwargs
        query, key, cache = given["query"], given.get("key"), given.get("cache")
        keys = (key if isinstance(key, Tensor) else query).shape[1]
        if isinstance(cache, layer.StaticCache):
            keys = cache.k.shape[2]
        elif isinstance(cache, layer.Cache):
            keys += cache.k.shape[2]
        count = query.shape[0] * query.shape[1] * keys * layer.embed_dim
        for left, right in (("query", "key"), ("probability", "value")):
            bits = (bits_of(_attention_site(layer, operand)) for operand in (left, right))
            self._multiplications[_Product(name, f"{left} x {right}", *bits)] += count

    def _stored_weights(self) -> dict[tuple[str, str], Weight]:
        """Tied weights are stored once for each width at which a layer that ran reads them."""
        held = [(name, w) for name, weights in self._weights.items() for w in weights]
        held.sort(key=lambda pair: (pair[0] not in self._called, pair[1].site is None))
        stored, widths = {}, dict[int, set[int]]()
        for name, weight in held:
            seen = widths.setdefault(weight.identity, set())
            if not seen or (name in self._called and bits_of(weight.site) not in seen):
                seen.add(bits_of(weight.site))
                stored[name, weight.name] = weight
        return stored

    def result(self) -> dict[str, Any]:
        stored, counts = self._stored_weights(), dict(self._multiplications)
        counted = {product[:2] for product in counts}
        for key, weight in stored.items():
            if key not in counted:
                counts[_Product(*key, FLOAT_BITS, bits_of(weight.site))] = 0
        order = {name: index for index, name in enumerate(self._layers)}
        rows = []
        for product in sorted(counts, key=lambda product: order[product.layer]):
            held = stored.pop(product[:2], None)
            per_example = counts[product] / max(self._examples, 1)
            rows.append(_row(product, per_example, 0 if held is None else held.size))
        keys = ("multiplications", "weights", *_KINDS)
        total: dict[str, Any] = {key: _tidy(sum(row[key] for row in rows)) for key in keys}
        average = total["memory"] / total["weights"] if total["weights"] else None
        return _with_ratios(total) | {"average_weight_bits": average, "layers": rows}


def _uses_of_a_weight(layer: nn.Layer, x: Tensor, y: Tensor) -> int:
    """Weights hold ``C_in / groups`` channels, so this counts groups correctly."""
    wrapper = wrapper_for(layer) or object
    if issubclass(wrapper, TransposeWrapper):  # Each input position is spread over the kernel.
        return math.prod(x.shape) // conv_settings(layer).in_channels
    if issubclass(wrapper, ConvolutionWrapper):
        return math.prod(y.shape) // conv_settings(layer).out_channels
    is_dense = issubclass(wrapper, (QuantizedLinear, ParallelWrapper)) or isinstance(
        layer, nn.RNNCellBase
    )
    return math.prod(x.shape[:-1]) if is_dense else 0


def _input_site(layer: nn.Layer, weight: str) -> Site | None:
    if not has_ports(layer):
        return None
    call = ports_of(layer).current
    first = next((site for path, site in call.inputs if path[0] == 0), call.source)
    if weight == "weight_ho":  # An LSTM's projection multiplies a value from inside the cell.
        return None
    if weight == "weight_hh":  # It multiplies the state.
        return next((site for path, site in call.inputs if path[0] != 0), None)
    return first


def _attention_site(attention: nn.Layer, operand: str) -> Site | None:
    sublayer = attention._sub_layers.get(operand)
    return None if sublayer is None else next(iter(activation_sites(sublayer)), None)


def _row(product: _Product, multiplications: float, weights: int) -> dict[str, Any]:
    widest = max(product.input_bits, product.weight_bits)
    if widest > FLOAT_BITS:
        raise ValueError(
            f"A quantizer of {shown(product.layer)} has {widest} bits, but the cost model stops at "
            f"{FLOAT_BITS}. Give it fewer, or leave that operand float."
        )
    lane = next(bits for bits in (4, 8, FLOAT_BITS) if widest <= bits)
    costs = {
        "multiplications": _tidy(multiplications),
        "weights": weights,
        "compute": _tidy(multiplications * product.input_bits * product.weight_bits),
        "linear_compute": _tidy(multiplications * lane),
        "memory": weights * product.weight_bits,
    }
    return product._asdict() | _with_ratios(costs)


def _with_ratios(costs: dict[str, Any]) -> dict[str, Any]:
    count, weights = costs["multiplications"], costs["weights"]
    in_float = (count * FLOAT_BITS**2, count * FLOAT_BITS, weights * FLOAT_BITS)
    return costs | {
        f"{kind}_ratio": costs[kind] / whole if whole else 1.0
        for kind, whole in zip(_KINDS, in_float)
    }


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else number
