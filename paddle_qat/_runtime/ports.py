"""Ports: the sites on a layer's inputs and outputs, for each time that a pass calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor, nn

from .._checks import shown
from .._kernels import Clip
from .._paddle.attributes import has_own, set_own
from .._paddle.compiling import entry_point, is_in_scope, is_tracing
from .._paddle.hooks import add_hook
from .._paddle.interception import CallSite
from .._paddle.recompute import as_in_first_run, is_recomputing
from .._paddle.structure import Path, is_float_tensor, made_by, positional_names, replace_at
from .._paddle.threads import PerThread
from .affine import Affines
from .call_order import CallOrder
from .op_specs import OpQuantSpec, OpSequence
from .passes import ForwardPass
from .repairs import TiedChannels
from .site import Site

# Paddle's layers take their input under either keyword.
_INPUT_KEYWORDS = ("x", "input")


@dataclass
class Call:
    inputs: list[tuple[Path, Site]] = field(default_factory=list)
    outputs: list[tuple[Path, Site]] = field(default_factory=list)
    source: Site | None = None
    """The site, here or upstream, on whose grid the input of a weighted layer lies."""
    source_is_model_input: bool = False
    operands: dict[Path, Site] | None = None
    """The same for each operand of a matmul layer."""
    result_channels: TiedChannels | None = None
    """Where a weighted layer can take in the gains of the sites that follow it."""
    applied_by_readers: tuple[Site, ...] = ()
    """Sites of its results that the ops which read those apply."""
    inner: Site | None = None
    """Of a BatchNorm with an activation inside, the site between the two."""
    affines: Affines | None = None
    program: OpSequence | None = None
    """The functional ops of a host."""
    cached: tuple[Any, Any] | None = None
    """In inference, a fingerprint of all that a weighted layer's operands come from, and those."""
    factors: tuple[Any, Any, Any] | None = None
    """In training, the gains of the source, and what they make of the weight on the host."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cached": None, "factors": None}


class Ports:
    current: PerThread[Call] = PerThread(lambda ports: ports.calls[0])
    is_running = PerThread(lambda _: False)
    """Whether the ops of a call of the layer are being intercepted."""

    def __init__(
        self,
        layer: nn.Layer,
        name: str,
        calls: int = 1,
        forward_pass: ForwardPass | None = None,
        places: Sequence[CallSite] = (),
    ) -> None:
        self.name = name
        self.calls = [Call() for _ in range(calls)]
        if places:
            self.order = CallOrder(calls, places)
        self._argument_names = positional_names(layer)
        self._forward_pass = forward_pass
        if calls > 1 and forward_pass is not None:
            forward_pass.repeated.append(self)

    @functools.cached_property
    def order(self) -> CallOrder:
        return CallOrder(len(self.calls))

    def attach_as_hooks(self, layer: nn.Layer) -> None:
        set_own(layer, _ports=self)
        add_hook(layer, self.enter, pre=True, first=False)
        add_hook(layer, self.leave, pre=False, first=True)

    def sites(self) -> list[Site]:
        own = [site for c in self.calls for _, site in (*c.inputs, *c.outputs)]
        own += [
            site for call in self.calls for site in (*call.applied_by_readers, call.inner) if site
        ]
        return own + [site for step in self.steps() for site in step.sites()]

    def steps(self) -> list[OpQuantSpec]:
        return [step for call in self.calls if call.program for step in call.program.steps]

    @property
    def is_enabled(self) -> bool:
        return self._forward_pass is None or self._forward_pass.enabled

    def warn_once(self, message: str) -> None:
        assert self._forward_pass is not None
        self._forward_pass.warn_once(message)

    @entry_point
    def enter(self, layer: nn.Layer, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        # ``jit.save`` calls the model's own pre-hooks without keyword arguments.
        arguments = self.quantize_inputs(args, kwargs or {})
        return arguments[0] if kwargs is None else arguments

    @entry_point
    def leave(self, layer: nn.Layer, args: Any, output: Any) -> Any:
        return made_by(self.name, self.quantize_outputs(output))

    def quantize_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        call = self._next_call()
        inputs = call.inputs if self._forward_pass is None else self._inputs_to_quantize(call)
        for path, site in inputs:
            if path == (0,) and args and is_float_tensor(args[0]):  # The usual case, spelled out.
                args = self.apply(site, args[0]), *args[1:]
                continue
            apply = functools.partial(self.apply, site)
            keyword = self._keyword(path[0], args, kwargs)
            if keyword is None:
                args = replace_at(args, path, apply)
            else:
                kwargs = replace_at(kwargs, (keyword, *path[1:]), apply)
        return args, kwargs

    def quantize_outputs(self, output: Any) -> Any:
        for path, site in self.current.outputs:
            output = replace_at(output, path, functools.partial(self.apply, site))
        return output

    def apply_after_relu(
        self, site: Site, x: Tensor, rectifier: Clip, relu: Callable[[], Tensor]
    ) -> Tensor:
        forward_pass = self._forward_pass
        if forward_pass is not None and forward_pass.is_open:
            forward_pass.ran[site.key] = True
        return site.call_after_relu(x, rectifier, relu)

    def _keyword(self, key: int | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if isinstance(key, str):
            return key
        if key < len(args):
            return None
        names = (*self._argument_names[key : key + 1], *(_INPUT_KEYWORDS if key == 0 else ()))
        return next((name for name in names if name in kwargs), None)

    @functools.cached_property
    def stray(self) -> Call:
        """Stands for each call that the trace did not see."""
        return Call()

    def _next_call(self) -> Call:
        if len(self.calls) == 1:
            return self.calls[0]
        if not self.is_enabled:
            self.current = self.calls[0]
        elif is_tracing():
            self.current = self._find_call()
        else:  # Backward recomputes the calls in reverse, and they were found already.
            call = as_in_first_run(self, None if is_recomputing() else self._find_call())
            self.current = call or self._find_call()
        return self.current

    def _find_call(self) -> Call:
        forward_pass = self._forward_pass
        is_training = forward_pass.is_training if forward_pass and forward_pass.is_open else None
        index = self.order.find(is_training)
        if index is None and is_training is None:
            self.warn_of_other_calls()
        return self.stray if index is None else self.calls[index]

    def warn_of_other_calls(self) -> None:
        self.warn_once(
            f"Layer {shown(self.name)} has ranges for each of the {len(self.calls)} calls that the "
            "example inputs made, but is now called from elsewhere, or more or less often. Other "
            "calls keep float activations. For one range that serves all calls, first quantize "
            "that part on its own, without example inputs."
        )

    def _inputs_to_quantize(self, call: Call) -> list[tuple[Path, Site]]:
        forward_pass, source = self._forward_pass, call.source
        assert forward_pass is not None
        if not forward_pass.enabled:
            return []
        if forward_pass.needs_whole_call and not forward_pass.is_open:
            forward_pass.warn_once(forward_pass.needs_whole_call)
        if source is None or call.inputs:
            return call.inputs
        if not forward_pass.is_open:  # The model's own hooks did not quantize its input.
            return [((0,), source)] if call.source_is_model_input else []
        if source.key not in forward_pass.ran:
            forward_pass.warn_once(
                f"This pass took another branch than the example inputs: {shown(self.name)} ran "
                f"without {source.info} before it, so its input may be float. Quantize without "
                "example inputs to give every layer its own input quantizer."
            )
        return []

    def apply(self, site: Site, x: Tensor) -> Tensor:
        forward_pass = self._forward_pass
        if forward_pass is None or not forward_pass.is_open:
            return site.call(x)
        forward_pass.ran[site.key] = True
        if not site.is_shared:
            return site.call(x)
        earlier = forward_pass.shared_results.get(site.key)
        if earlier is None or earlier[0] is not x or not is_in_scope(earlier[1]):
            earlier = forward_pass.shared_results[site.key] = (x, site.call(x))
        return earlier[1]


def has_ports(layer: nn.Layer) -> bool:
    return has_own(layer, "_ports")


def ports_of(layer: nn.Layer) -> Ports:
    """Of a wrapper, or of another layer that ``has_ports``."""
    return vars(layer)["_ports"]
