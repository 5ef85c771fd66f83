"""A site: the preprocess and the quantizer of one tensor."""

from __future__ import annotations

import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from numpy import ndarray
from paddle import Tensor, nn
from paddle.quantization.factory import QuanterFactory

from .._checks import add_context
from .._config.ops import SIGMOID_GRID
from .._config.settings import Settings, takes_a_layer
from .._config.targets import Target
from .._kernels import Clip, QParams, backend_for, fused_kernel_for, plain
from .._kernels.spec import STRAIGHT_THROUGH, WeightChange
from .._paddle import places
from .._paddle.attributes import has_own, set_own
from .._paddle.compiling import entry_point, is_tracing, traceable
from .._paddle.hooks import add_hook, add_state_dict_hook, has_hooks
from .._paddle.overrides import is_overridden, overridable
from .._paddle.precision import without_auto_cast
from .._paddle.quanters import quanter_for, with_old_scalars
from .._paddle.recompute import as_in_first_run, is_in_recompute, is_recomputing
from .._paddle.state import is_loading, keys_being_loaded
from .._paddle.structure import Path, has_data
from .._plugin import DataInitialized, Plugin, SiteInfo
from .._recipes import QuantizerFactory
from ..preprocess import PACT
from ..quantizers import DSQ, Binary, Fixed, IntGrid, Quantizer
from ..quantizers._even import EvenLevels
from ..quantizers._paddle_quanter import PaddleQuanter, as_quantizer
from ..quantizers._quantizer import WarnOnce
from .passes import ForwardPass, Switch
from .records import describe, describe_target
from .repairs import Repairable

_OWN_PLUGINS = {"preprocess": (PACT,), "quantizer": (Quantizer, Binary, EvenLevels)}


def site_key(role: str, path: Path) -> str:
    """The name under which a layer holds a site, and so its key in a checkpoint."""
    if role == "weight":
        return f"{path[0]}_site"
    parts = () if path == (0,) else path
    return "_".join([f"{role}_site", *map(str, parts)]).replace(".", "_")


def folded(weight: Tensor, factor: Tensor | None) -> Tensor:
    """In the factor's dtype, which is float32 even where the weight is in half precision."""
    return weight if factor is None else weight.astype(factor.dtype) * factor


def _is_finite(x: Tensor) -> bool:
    return bool(x.detach().astype("float32").isfinite().all())


def _evaluate(plugin: nn.Layer, args: Any, kwargs: Any = None) -> None:
    for layer in plugin.sublayers(include_self=True):
        set_own(layer, training=False)


@contextmanager
def _repeating_first_run(plugin: nn.Layer) -> Iterator[None]:
    """A custom plug-in knows nothing of recompute, so it runs again on copies of its old state."""
    if not (plugin.training and is_in_recompute()):
        yield
        return
    slots = [
        (holder, key, tensor)
        for layer in plugin.sublayers(include_self=True)
        for holder in (layer._buffers, layer._parameters)
        for key, tensor in holder.items()
        if tensor is not None and tensor.stop_gradient and has_data(tensor)
    ]
    earlier = as_in_first_run(plugin, [tensor.clone() for _, _, tensor in slots])
    slots = slots if is_recomputing() and len(slots) == len(earlier) else []
    for (holder, key, _), tensor in zip(slots, earlier):
        holder[key] = tensor.clone()
    try:
        yield
    finally:
        for holder, key, tensor in slots:
            holder[key] = tensor


class Site(Repairable, Switch):
    WHILE_INSPECTED = (("observes", False),)

    observes = False
    """Whether it takes in data in any mode and rounds nothing, as Paddle's observers do."""
    target: Target | None = None
    _written: dict[str, list[int]] | None = None
    _held: tuple[Tensor, ...] | None = None
    """While the weight is frozen, the plug-ins' parameters that were stopped with it."""

    __getstate__ = Switch.__getstate__

    def __init__(self, info: SiteInfo, preprocess: nn.Layer | None, quantizer: nn.Layer) -> None:
        super().__init__()
        self.info, self.enabled = info, True
        self.preprocess = preprocess
        self.quantizer = quantizer
        self.key = ""
        """Tells the site from the others of its ``forward_pass``."""
        self.forward_pass: ForwardPass | None = None
        self.delay = 0
        self.is_shared = False
        """Whether several layers apply it to one tensor."""
        self.is_optional = False
        """Whether the model may well never use it."""
        self.notes: dict[str, Any] = {}
        """What the plan said of it, for reports."""
        self._written = self._repairs = None
        self._tried: dict[str, bool] = {}
        self.blamed: dict[str, bool] = {}
        """The plug-in classes that were warned of, at any site of the model."""
        self.register_buffer("format", paddle.zeros([len(self.describe())], "float32"))
        add_state_dict_hook(self, "paddle_qat", self._refresh_format)

    @property
    def is_on(self) -> bool:
        return self.enabled and not self.repairs.is_float

    def lacks_a_range(self) -> bool:
        quantizer = self.quantizer
        if isinstance(quantizer, Quantizer):
            return not (quantizer._prepared and quantizer.range.is_known())
        return isinstance(quantizer, PaddleQuanter) and quantizer.lacks_a_range()

    def describe(self) -> list[int]:
        return describe(self.quantizer, self.info.bits)

    def aim_at(self, target: Target) -> None:
        self.target = target
        self.register_buffer("runtime", paddle.zeros_like(self._buffers["format"][:2]))

    def _refresh_format(self, state: Any) -> None:
        """``set_state_dict`` may have put another model's records here."""
        if is_tracing():
            return
        records = {"format": self.describe(), "runtime": describe_target(self.target)}
        if records == self._written and not places.is_on_cpu(self._buffers["format"]):
            return  # Writing would wait for the device.
        for key, numbers in records.items():
            if (record := self._buffers.get(key)) is not None:
                record.set_value(paddle.to_tensor(numbers).astype(record.dtype))
        set_own(self, _written=records)

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        if is_loading(args, kwargs):
            set_own(self, _written=None)
            self._drop_stale_repairs(*keys_being_loaded(args, kwargs))
            if self.forward_pass is not None:
                self.forward_pass.was_loaded = True
        if not is_tracing() and (
            self._written is None or places.is_on_cpu(self._buffers["format"])
        ):
            self.forget_repairs()
        return super()._state_dict_impl(*args, **kwargs)

    def _drop_stale_repairs(self, prefix: str, loaded: Container[str]) -> None:
        """Each belongs to the range, or the weight, that it was found with."""
        has_weight = self.info.role == "weight" and prefix.removesuffix("_site.") in loaded
        of_weight = self.OF_THE_WEIGHT * has_weight
        stale = self.STEADY_BUFFERS if f"{prefix}format" in loaded else of_weight
        for name in filter(self.can_repair, stale):
            if prefix + name not in loaded:
                self._write(name, 0)

    def freeze(self) -> None:
        set_own(self, _held=None if self._held is None else ())
        for plugin in self.children():
            if hasattr(plugin, "freeze"):
                plugin.freeze()
            else:
                add_hook(plugin, _evaluate, pre=True, first=True)

    def _follow_if_weight(self, x: Tensor) -> None:
        if self.info.role == "weight" and paddle.is_grad_enabled() and not is_tracing():
            self.follow(x)

    def follow(self, weight: Tensor) -> None:
        """What quantizes a frozen weight is frozen too, for as long as the weight is."""
        rate = getattr(weight, "optimize_attr", {}).get("learning_rate", 1)
        is_frozen = weight.stop_gradient or (isinstance(rate, (int, float)) and rate == 0)
        if is_frozen == (self._held is not None):
            return
        own = tuple(p for p in self.parameters() if not p.stop_gradient)
        for parameter in own if is_frozen else self._held or ():
            parameter.stop_gradient = is_frozen
        set_own(self, _held=own if is_frozen else None)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return self.quantize(x)

    def call(self, x: Tensor) -> Tensor:
        """``self(x)`` from within an entry point, without what Paddle spends on a call."""
        run = self if has_hooks(self) else self.quantize
        x = places.beside(x, self._buffers["format"])
        if not (self.has_gains_for(x) and self.is_on):
            return run(x)
        y = self._fused_with_gains(x, None)
        return self.unscaled(run(self.scaled(x))).astype(x.dtype) if y is None else y

    def _fused_with_gains(self, x: Tensor, rectifier: Clip | None) -> Tensor | None:
        gains, plugins = self.repairs.on_host, self._sub_layers
        if gains is None or has_hooks(self) or "preprocess" in plugins:
            return None
        if not self._suits_fused_kernel(x) or self._may_be_delayed():
            return None
        return plugins["quantizer"].fused(x, rectifier, gains)

    def fused_weight(
        self, weight: Tensor, factors: ndarray | None, inverses: ndarray | None
    ) -> Tensor | None:
        """``Weights.unfolded``, if the fused kernel can make it. See ``WeightChange``."""
        plugins, repairs = self._sub_layers, self.repairs
        if "preprocess" in plugins or not self._suits_fused_kernel(weight) or repairs.share != 1:
            return None
        offset = self._buffers["compensation"] if repairs.is_compensated else None
        if offset is not None and (offset.dtype != paddle.float32 or not places.is_on_cpu(offset)):
            return None
        if self._may_be_delayed() or plugins["quantizer"].layout is not None:
            return None
        self._follow_if_weight(weight)
        return plugins["quantizer"].fused(weight, None, WeightChange(offset, factors, inverses))

    def quantize_rows(self, table: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        """``quantize(table)[index]``, from ``rows``, which are ``table[index]``."""
        quantizer = self.quantizer
        if self._is_active() is False:
            return rows
        if isinstance(quantizer.range, DataInitialized) and not quantizer.range.has_started():
            self.quantize(table.detach())
        if self.repairs.is_compensated:
            rows = self.compensated(rows, rows, index)
        return quantizer.of_rows(index)(rows)

    def quantize(self, x: Tensor) -> Tensor:
        """Preprocess and round, in one pass of the fused kernel if it can do both."""
        is_fused = self._suits_fused_kernel(x) and self.repairs.offsets is None
        y = self._fused(x, None) if is_fused else None
        if y is not None:
            return y
        return self.prepare_and_quantize(x)[1] if self.is_on else x

    def call_after_relu(self, x: Tensor, rectifier: Clip, relu: Callable[[], Tensor]) -> Tensor:
        """``call(relu())``, where ``relu`` applies ``rectifier`` to ``x``."""
        fused = None if has_hooks(self) else fused_kernel_for(x)
        if fused is None or not self._suits_fused_kernel(x):
            return self.call(relu())
        if self.has_gains_for(x):
            y = self._fused_with_gains(x, rectifier)
            return self.call(fused.apply_clip(x, rectifier)) if y is None else y
        y = self._fused(x, rectifier)
        if y is not None:
            return y
        # Paddle's own ReLU saves a tensor, and both runs of a recomputed block must save the same.
        return self.prepare_and_quantize(fused.apply_clip(x, rectifier))[1]

    def call_as_gate(self, x: Tensor, op: str, source: Site | None) -> Tensor:
        """``x * call(op(x))``: a hardswish or a swish. ``x`` lies on the grid of ``source``."""
        if op == "sigmoid" and source is not None and source.is_on and source.has_gains_for(x):
            return x * self.call(nn.functional.sigmoid(self.on_table_grid(x)))
        plugins, y = self._sub_layers, None
        is_plain = op == "hardsigmoid" and "preprocess" not in plugins and not has_hooks(self)
        if is_plain and self._suits_fused_kernel(x) and not self._may_be_delayed():
            y = plugins["quantizer"].fused_hardswish(x)
        return x * self.call(getattr(nn.functional, op)(x)) if y is None else y

    @overridable
    def on_table_grid(self, x: Tensor) -> Tensor:
        """An integer sigmoid is a table, so all channels must reach it on one grid."""
        if self.quantizer.collector is not None:
            return x
        ops = backend_for(x)
        grid = QParams(*map(ops.constant, SIGMOID_GRID))
        return ops.quantize(x.astype("float32"), grid, None, STRAIGHT_THROUGH).astype(x.dtype)

    def has_only_builtin_plugins(self) -> bool:
        """Whether only the package's own code takes part, so that it may take short cuts."""
        for slot, plugin in self._sub_layers.items():
            is_replaced = is_overridden(plugin) or has_own(plugin, "forward")
            if type(plugin) not in _OWN_PLUGINS.get(slot, ()) or is_replaced or has_hooks(plugin):
                return False
        return not is_overridden(self)

    def _suits_fused_kernel(self, x: Tensor) -> bool:
        if not self.is_on or backend_for(x) is plain or not self.has_only_builtin_plugins():
            return False
        return x.dtype == paddle.float32 and 0 not in x.shape

    def _may_be_delayed(self) -> bool:
        forward_pass = self.forward_pass
        if self.observes or not (forward_pass and forward_pass.counter):
            return self.observes
        # Outside a pass of the whole model, asking whether a delay is over counts as a call.
        return not (forward_pass.is_open and self._is_active())

    def _fused(self, x: Tensor, rectifier: Clip | None) -> Tensor | None:
        plugins = self._sub_layers
        self._follow_if_weight(x)
        if self._may_be_delayed():
            return None
        if "preprocess" not in plugins:
            x = self.compensated(x, x) if self.repairs.is_compensated else x
            return plugins["quantizer"].fused(x, rectifier)
        clip = None if self.repairs.is_compensated else plugins["preprocess"].as_clip(x, rectifier)
        return None if clip is None else plugins["quantizer"].fused(x, clip)

    @overridable
    def prepare_and_quantize(self, x: Tensor, factor: Any = None) -> tuple[Tensor, Tensor]:
        """``x`` preprocessed, and that quantized, after multiplying by ``factor`` if given."""
        self._follow_if_weight(x)
        active = self._is_active()
        prepared = x if self.preprocess is None else self._run("preprocess", self.preprocess, x)
        if self.repairs.is_compensated:
            prepared = self.compensated(prepared, x)
        if self.observes and isinstance(self.quantizer, PaddleQuanter):
            return prepared, self.quantizer.observe(folded(prepared, factor))
        if active is False:
            self._observe(folded(prepared, factor))
            return x, folded(x, factor)
        if (shift := self.channel_shift(x)) is not None:
            y = self._run("quantizer", self.quantizer, prepared - shift) + shift
        else:
            y = self._run("quantizer", self.quantizer, folded(prepared, factor))
        if active is True:
            return prepared, y
        return paddle.where(active, prepared, x), paddle.where(active, y, folded(x, factor))

    @overridable
    def channel_shift(self, x: Tensor) -> Tensor | None:
        """The offsets, in the units of the scaled tensor."""
        if self.repairs.offsets is None or not self.has_gains_for(x):
            return None
        shift = self.channel_offsets() * plain.detached(self.quantizer.step())
        return plain.along(shift, x, self.gain_axis)

    def _is_active(self) -> bool | Tensor:
        if self.training and self.forward_pass is not None:
            self.forward_pass.note_training_call(self.key)
        return self.is_past_delay()

    def is_past_delay(self) -> bool | Tensor:
        counter = self.forward_pass and self.forward_pass.counter
        if self.observes or not (counter and self.training and self.delay):
            return not self.observes
        has_reached = counter.has_reached(self.delay)
        return has_reached if is_tracing() else as_in_first_run(self, has_reached)

    def _observe(self, x: Tensor) -> None:
        if isinstance(self.quantizer, Quantizer):
            without_auto_cast(functools.partial(self.quantizer.observe, always=self.observes), x)
        else:
            self._run("quantizer", self.quantizer, x.detach())

    def _run(self, slot: str, plugin: nn.Layer, x: Tensor) -> Tensor:
        if isinstance(plugin, Plugin):
            return plugin(x)
        if is_tracing():
            return traceable(plugin)(x)
        with _repeating_first_run(plugin), with_old_scalars(plugin):
            y = plugin(x)
        if not isinstance(y, Tensor):
            raise TypeError(
                f"{self._describe(slot)} returned {type(y).__name__}. It must return one tensor."
            )
        if y.shape != x.shape:
            raise ValueError(
                f"{self._describe(slot)} turned shape {list(x.shape)} into {list(y.shape)}. "
                "A plug-in must return the shape that it is given."
            )
        if slot not in self._tried and _is_finite(x):
            self._tried[slot] = True
            kind = type(plugin).__qualname__
            if kind not in self.blamed and not _is_finite(y):
                self.blamed[kind] = True
                warnings.warn(
                    f"{self._describe(slot)} turned finite input into NaN or infinity on its "
                    "first call. Look for a division by zero, such as a range whose upper and "
                    "lower ends start equal.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return y

    def _describe(self, slot: str) -> str:
        return f"The {slot} {type(getattr(self, slot)).__name__} on {self.info}"


class SiteAlias(nn.Layer):
    """A second key in ``state_dict`` for a site that is stored elsewhere."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        set_own(self, site=site)

    def _state_dict_impl(self, destination: Any, *args: Any, **kwargs: Any) -> Any:
        # Paddle loads without hooks, and would warn of the alias where a checkpoint lacks it.
        if is_loading((destination, *args), kwargs):
            return destination
        return self.site._state_dict_impl(destination, *args, **kwargs)


class SiteBuilder:
    """Builds the sites of one model, each with its own plug-in instances."""

    def __init__(self, weight: QuantizerFactory, activation: QuantizerFactory) -> None:
        self._weight, self._activation = weight, activation
        self._notice = WarnOnce()
        self._blamed: dict[str, bool] = {}
        self._used: dict[int, nn.Layer] = {}

    def build(
        self, info: SiteInfo, settings: Settings, like: Tensor | None, host: nn.Layer
    ) -> Site:
        """A site with its state on the device of ``like``, and its plug-ins in that dtype."""
        prefix = "weight" if info.role == "weight" else "act"
        preprocess = self._instance(settings, f"{prefix}_preprocess_layer", info, host)
        quantizer = self._instance(settings, f"{prefix}_quantize_layer", info, host)
        if quantizer is None and info.bounds is not None:
            quantizer = Quantizer(IntGrid(info.bits, symmetric=False), Fixed(*info.bounds))
        elif quantizer is None:
            quantizer = (self._weight if info.role == "weight" else self._activation)(info)
        info = dataclasses.replace(info, preprocessed=preprocess is not None)
        site = Site(info, preprocess, quantizer)
        site.blamed = self._blamed
        for plugin in site.sublayers():
            if hasattr(plugin, "bind_site"):
                plugin.bind_site(info)
            if isinstance(plugin, (Quantizer, DSQ, PaddleQuanter)):
                plugin.notice = self._notice
        for layer in site.sublayers(include_self=True):
            layer.training = host.training
        if like is not None:
            places.move_like(site, like)
        return site

    def _instance(
        self, settings: Settings, name: str, info: SiteInfo, host: nn.Layer
    ) -> nn.Layer | None:
        spec: Any = getattr(settings, name)
        if spec is None:
            return None
        try:
            if isinstance(spec, QuanterFactory) or takes_a_layer(spec):
                layer = quanter_for(spec, host)
            else:
                layer = copy.deepcopy(spec) if isinstance(spec, nn.Layer) else spec()
                layer = quanter_for(layer, host) if isinstance(layer, QuanterFactory) else layer
        except Exception as error:
            add_context(error, f"This came from building {name} for {info}.")
            raise
        if not isinstance(layer, nn.Layer):
            raise TypeError(f"{name} must return a paddle.nn.Layer, but returned {layer!r}.")
        if id(layer) in self._used:
            layer = copy.deepcopy(layer)
        self._used[id(layer)] = layer
        return as_quantizer(layer, info.role == "weight") if "quantize" in name else layer
