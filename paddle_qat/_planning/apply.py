"""Carrying out a plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import paddle
from paddle import Tensor, nn

from .._config.settings import Settings
from .._paddle.attributes import get_own, has_own, set_own
from .._paddle.layers import conv_settings, groups_of, is_batch_norm
from .._paddle.places import move_like
from .._plugin import SiteInfo
from .._runtime.batching import RangeBatching
from .._runtime.dataflow import record_dataflow
from .._runtime.input_mean import InputMean
from .._runtime.modes import is_large
from .._runtime.optimizer_watch import OptimizerWatch
from .._runtime.passes import ForwardPass, StepCounter
from .._runtime.ports import Ports
from .._runtime.repairs import StatisticsHold
from .._runtime.site import Site, SiteAlias, SiteBuilder, site_key
from .._runtime.sync import RangeSync
from .._runtime.training_watch import TrainingWatch, watch_of
from ..quantizers import Quantizer
from ..quantizers._saturation import SaturationBounds
from ..wrappers._attention import Operand
from ..wrappers._batch_norm import QuantizedBatchNorm
from ..wrappers._catalog import wrapper_for
from ..wrappers._dense import ConvolutionWrapper
from ..wrappers._merged import MergedConv2D, ReparamWatch
from ..wrappers._rectifier import QuantizedRectifier, is_stock_rectifier
from ..wrappers._replaced_norms import norm_watches
from ..wrappers._weighted import WeightedWrapper
from .folding import LateFolds, link_fold
from .op_sites import OpSites
from .plan import ALREADY_QUANTIZED, INNER, Plan, PlannedSite, Port
from .planner import Request, fold_candidates
from .repairs import make_room_for_repairs
from .scope import Scope, children, walk
from .target_checks import block_size, check_site

_SITES_TO_BATCH = 6
"""With fewer, its fixed cost is more than it saves."""


class Applier:
    def __init__(self, plan: Plan, scope: Scope, request: Request) -> None:
        self._plan, self._scope, self._request = plan, scope, request
        self._layers = scope.layers
        self._builder = SiteBuilder(request.recipe.weight, request.recipe.activation)
        self._has_delay = request.quant_delay > 0 or request.freeze_bn_delay is not None
        self._folds_late = request.folds_without_examples and not plan.calls
        # A model that needs no hooks of its own gets none.
        self._has_ranks = paddle.distributed.get_world_size() > 1
        is_traced = plan.calls or plan.folds or plan.heads
        needs_pass = is_traced or self._has_delay or self._folds_late or self._has_ranks
        self._pass = ForwardPass() if needs_pass else None

    def apply(self) -> None:
        plan, model = self._plan, self._layers[""]
        skipped = [skip for skip in plan.skipped if skip.reason != ALREADY_QUANTIZED]
        if plan.sites or not has_own(model, "_left_float"):
            set_own(model, _left_float=[*get_own(model, "_left_float", ()), *skipped])
        if not plan.sites:
            return
        for name in plan.weighted:
            self._wrap(name)
        self._op_sites = OpSites(plan, self._layers, self._new_ports)
        sites = [self._add_site(planned, index) for index, planned in enumerate(plan.sites)]
        for (name, call), index in plan.sources.items():
            planned, wrapper_call = plan.sites[index], self._layers[name]._ports.calls[call]
            wrapper_call.source = sites[index]
            wrapper_call.source_is_model_input = not planned.ports[0].name
        for (name, call), operands in plan.operands.items():
            if not has_own(self._layers[name], "_ports"):
                self._add_ports(name)
            sources = {path: sites[index] for path, index in operands.items()}
            self._layers[name]._ports.calls[call].operands = sources
        self._op_sites.link(sites)
        layers = self._layers
        folds = [link_fold(layers[name], layers[norm], norm) for name, norm in plan.folds.items()]
        if self._request.recipe.repairs:
            make_room_for_repairs(plan, sites, layers, self._request.recipe.follows_dataflow)
        coarse = [site for site in sites if site.info.bits < 8]
        fitted = next((site for site in coarse if site.can_repair("compensation")), sites[0])
        holds = self._request.recipe.repairs and self._request.freeze_bn_delay is None
        if holds and (plan.calls or coarse) and self._norms():
            self._freeze_norms_at(StatisticsHold(fitted), 0)
        for key, dataflow in plan.dataflows.items():
            record_dataflow(layers[key] if isinstance(key, str) else sites[key], dataflow)
        self._watch_parameters(sites)
        if self._pass is not None:
            self._pass.folds = folds
            self._attach_pass(self._pass)
        if len(sites) >= _SITES_TO_BATCH:
            RangeBatching(sites).attach(model)
        if watch_of(model) is None:
            TrainingWatch().attach(model)

    def _attach_pass(self, forward_pass: ForwardPass) -> None:
        model = self._layers[""]
        forward_pass.attach(model)
        if self._has_delay:
            self._add_counter(forward_pass)
        if self._has_ranks:
            forward_pass.sync = RangeSync(model)
        forward_pass.watches = [*norm_watches(self._layers), *self._link_merged()]
        if self._folds_late:
            LateFolds(*fold_candidates(self._plan, self._scope), forward_pass).attach(model)

    def _watch_parameters(self, sites: list[Site]) -> None:
        layers = [self._layers[name] for name in self._plan.weighted]
        # Listing a layer's parameters also freezes the sites of its frozen weights.
        own = [p for layer in layers for _, p in layer.named_parameters(include_sublayers=False)]
        weights = [p for p in own if not p.stop_gradient and p.ndim > 1]
        added = [p for site in sites for p in site.parameters() if not p.stop_gradient]
        if weights and added:
            watch = OptimizerWatch([weights[0], weights[-1]], added)
            set_own(layers[0], _optimizer_watch=watch)

    def _link_merged(self) -> Iterator[ReparamWatch]:
        for name in self._plan.weighted:
            if isinstance(proxy := self._layers[name], MergedConv2D):
                proxy.listen()
                host = name.rpartition(".")[0]
                prefix = f"{host}." if host else ""
                parts = children(self._layers[host])
                in_use = [part for key, part in parts if prefix + key in self._plan.calls]
                yield ReparamWatch(self._layers[host], proxy, in_use)

    def _new_ports(self, name: str) -> Ports:
        calls = self._plan.calls.get(name, 1)
        places = self._plan.places.get(name, ()) if calls > 1 else ()
        return Ports(self._layers[name], name, calls, self._pass, places)

    def _add_ports(self, name: str) -> None:
        layer, ports = self._layers[name], self._new_ports(name)
        if is_stock_rectifier(layer):
            set_own(QuantizedRectifier._wrap(layer), _ports=ports)
        else:
            ports.attach_as_hooks(layer)

    def _wrap(self, name: str) -> None:
        layer = self._layers[name]
        wrapper = wrapper_for(layer)
        assert wrapper is not None
        wrapper._adopt(layer, type(layer))
        hosts_nothing = self._scope.settings(name).activation_bits is None
        ports = Ports(layer, name) if hosts_nothing else self._new_ports(name)
        target = self._request.target
        rounds_bias = name in self._plan.calls and (target is None or target.rounds_bias)
        set_own(layer, _ports=ports, weight_site=None, _rounds_bias=rounds_bias)
        if self._is_large:
            set_own(layer, _keeps_operands=False)

    @functools.cached_property
    def _is_large(self) -> bool:
        return is_large(self._layers[""])

    def _add_site(self, planned: PlannedSite, index: int) -> Site:
        owner = planned.ports[0]
        host, (keeper, key) = self._layers[owner.layer], self._home(planned.role, owner)
        settings, target = planned.settings, self._request.target
        info = self._site_info(planned)
        if target is not None and target.zero_points != "any":
            info = dataclasses.replace(info, symmetric=True, bounds=None)
        if planned.recipe_decides:
            settings = Settings(act_quantize_layer=self._request.recipe.functional_result)
        site = self._builder.build(info, settings, self._like(keeper), host)
        site.is_optional = owner.layer in self._request.observed
        site.key, site.forward_pass, site.delay = str(index), self._pass, self._request.quant_delay
        site.is_shared = len(planned.readers or planned.ports) > 1
        site.notes = {"call": owner.call, "reason": planned.reason, "rule": planned.rule}
        if target is not None:
            site.aim_at(target)
            check_site(target, site, self._request.recipe.in_blocks)
        if planned.float_is_faster is not None:
            site.add_repair("float_is_faster", [1])
            site.overrides_cost = planned.overrides_cost
        if planned.float_is_faster and not planned.overrides_cost:
            site.repair("float_is_faster", 1)
        if planned.role == "weight" and owner.layer in self._plan.integer_layers:
            host.input_mean_site = InputMean(host)
        if (
            planned.window is not None
            and not info.symmetric
            and isinstance(site.quantizer, Quantizer)
        ):
            site.quantizer.window = SaturationBounds(*planned.window)

        self._check_mode(site, host)
        self._store(keeper, key, site)
        for port in planned.aliases:
            self._store(*self._home(planned.role, port), SiteAlias(site))
        if owner.op:
            site.notes["op"] = owner.op
        if planned.readers:
            if not has_own(host, "_ports"):
                self._add_ports(owner.layer)
            host._ports.calls[owner.call].applied_by_readers += (site,)
        if owner.op or planned.readers:
            self._op_sites.bind(planned, site)
        elif planned.role == "input" and owner.layer not in self._plan.calls and wrapper_for(host):
            host._bind_input(owner.path, site)
        elif planned.role != "weight":
            for port in planned.ports:
                layer = self._layers[port.layer]
                if not has_own(layer, "_ports"):
                    self._add_ports(port.layer)
                call = layer._ports.calls[port.call]
                if port.path == INNER:
                    call.inner = site
                    continue
                (call.inputs if planned.role == "input" else call.outputs).append((port.path, site))
        return site

    def _home(self, role: str, port: Port) -> tuple[nn.Layer, str]:
        """The layer that stores the site of a port, and its key there."""
        (depth, keeper), key = self._keeper(port.layer), site_key(role, port.path)
        key = f"{port.op}_{key}" if port.op else key
        key = f"parent{depth}_{key}" if depth else key
        return keeper, f"{key}_call{port.call}" if port.call else key

    def _check_mode(self, site: Site, host: nn.Layer) -> None:
        is_aqt = isinstance(site.quantizer, Quantizer) and site.quantizer.mode == "aqt"
        if is_aqt and not isinstance(host, nn.Linear):
            raise ValueError(f"mode='aqt' is for Linear, not for {site.info}. Set it with a Rule.")

    def _site_info(self, planned: PlannedSite) -> SiteInfo:
        name = planned.ports[0].layer
        layer = self._layers[name]
        if isinstance(layer, WeightedWrapper):
            info = layer._site_info(layer, name, planned.role, planned.bits, planned.ports[0].path)
            target, weight_site = self._request.target, layer.weight_site
            if planned.role == "input" and weight_site is not None:
                return dataclasses.replace(info, block=block_size(weight_site))
            if planned.role != "weight" or name not in self._plan.integer_layers or target is None:
                return info
            # A depthwise kernel widens each product first.
            outputs, inputs = layer.weight.shape[:2]
            is_depthwise = inputs == 1 and groups_of(layer) == outputs
            may_saturate = target.pair_sum_bits is not None and not is_depthwise
            return dataclasses.replace(
                info,
                may_saturate=may_saturate,
                pairs_channels=target.pairs_channels,
                may_widen=not target.halves_weights,
                may_be_halved=target.halves_weights,
            )
        info = SiteInfo(planned.ports[0].name, planned.role, planned.bits, bounds=planned.bounds)
        if isinstance(layer, Operand):
            bounds = (0.0, 1.0) if layer.is_probability else None
            return dataclasses.replace(info, has_heads=True, bounds=bounds)
        if planned.shape is None or len(planned.shape) < 2:
            return info
        axis = 1 if len(planned.shape) in self._channels_first_ranks else -1
        return dataclasses.replace(info, channel_axis=axis, channels=planned.shape[axis])

    @functools.cached_property
    def _channels_first_ranks(self) -> set[int]:
        """Between layers, a tensor is taken to be laid out as the convolutions of its rank are."""
        convolutions = (x for x in self._layers.values() if isinstance(x, ConvolutionWrapper))
        settings = map(conv_settings, convolutions)
        return {len(x.kernel_size) + 2 for x in settings if x.channel_dim == 1}

    def _keeper(self, name: str) -> tuple[int, nn.Layer]:
        """The layer that stores a host's state, and how far below the host it is.

        A layer with sublayers may run all of them in turn, as Sequential does, so it gets no more.
        """
        host, leaf = self._layers[name], None
        for inner_name, layer in walk(host):
            depth = inner_name.count(".") + bool(inner_name)
            is_container = isinstance(layer, (nn.Sequential, nn.LayerList, nn.LayerDict))
            if isinstance(layer, WeightedWrapper) and not is_container:
                return depth, layer
            if leaf is None and not is_container and not children(layer):
                leaf = depth, layer
        if leaf is None and name and isinstance(host, nn.Sequential) and not children(host):
            return 0, self._keeper("")[1]
        return leaf or (0, host)

    def _like(self, keeper: nn.Layer) -> Tensor | None:
        """The weight whose device and dtype new state takes."""
        if not isinstance(keeper, WeightedWrapper) and self._plan.weighted:
            keeper = self._layers[self._plan.weighted[0]]
        own = (parameter for parameter in keeper._parameters.values() if parameter is not None)
        return next(own, None)

    def _store(self, keeper: nn.Layer, key: str, layer: nn.Layer) -> None:
        while key in keeper._sub_layers:
            key += "_"
        setattr(keeper, key, layer)

    def _add_counter(self, forward_pass: ForwardPass) -> None:
        counter = forward_pass.counter = StepCounter()
        keeper = self._keeper("")[1]
        if (like := self._like(keeper)) is not None:
            move_like(counter, like)
        self._store(keeper, "step_counter", counter)
        if (delay := self._request.freeze_bn_delay) is not None:
            self._freeze_norms_at(counter, delay)

    def _norms(self) -> list[nn.Layer]:
        norms = (name for name, layer in self._layers.items() if is_batch_norm(layer))
        return [self._layers[name] for name in norms if not self._scope.skip_reason(name)]

    def _freeze_norms_at(self, counter: StepCounter | StatisticsHold, step: int) -> None:
        for norm in self._norms():
            QuantizedBatchNorm._wrap(norm)._freeze_at = counter, step
