"""The one private module that a pickled model names.

Pickle finds a class or a function by its ``__module__`` and ``__qualname__``. Each private one that
a model can hold is given this module and its key in ``STORED``, and each public one its package.
So any of them can be renamed or moved, as long as the keys and this module's name stay.
"""

from __future__ import annotations

from typing import Any

from .. import _plugin, _recipes, preprocess, quantizers, wrappers
from .._config import settings, targets
from .._config.rules import Rule
from .._finetuning.distillation import Distillation
from .._kernels import spec
from .._loading import model
from .._paddle import layers, quanters, threads
from .._planning import folding, origin, plan, planner
from .._runtime import (
    affine,
    batching,
    call_order,
    dataflow,
    high_level,
    input_mean,
    op_specs,
    optimizer_watch,
    originals,
    passes,
    ports,
    repairs,
    seen_inputs,
    site,
    sync,
    training_watch,
)
from ..quantizers import (
    _even,
    _grids,
    _layouts,
    _learned,
    _paddle_quanter,
    _quantizer,
    _ranges,
    _running,
    _saturation,
)
from ..wrappers import (
    _adapters,
    _attention,
    _base,
    _batch_norm,
    _embedding,
    _interceptor,
    _merged,
    _precision,
    _proxies,
    _rectifier,
    _recurrent,
    _replaced_norms,
)
from . import config_rules

STORED: dict[str, Any] = {
    "_Layers": config_rules._Layers,
    "_aimed_activation": config_rules._aimed_activation,
    "_observer_for": config_rules._observer_for,
    "Settings": settings.Settings,
    "_named": targets._named,
    "ChannelGains": spec.ChannelGains,
    "Rounding": spec.Rounding,
    "Block": model.Block,
    "Device": model.Device,
    "Dtype": model.Dtype,
    "If": model.If,
    "InferenceModel": model.InferenceModel,
    "Instruction": model.Instruction,
    "Interface": model.Interface,
    "Several": model.Several,
    "Sizes": model.Sizes,
    "Slot": model.Slot,
    "Stored": model.Stored,
    "While": model.While,
    "_hold": layers._hold,
    "Stock": quanters.Stock,
    "_Local": threads._Local,
    "LateFolds": folding.LateFolds,
    "Contents": origin.Contents,
    "Origin": origin.Origin,
    "Skip": plan.Skip,
    "Request": planner.Request,
    "Shards": _plugin.Shards,
    "SiteInfo": _plugin.SiteInfo,
    "Recipe": _recipes.Recipe,
    "_block_activation": _recipes._block_activation,
    "_block_weight": _recipes._block_weight,
    "_default_activation": _recipes._default_activation,
    "_default_weight": _recipes._default_weight,
    "_paddle_quantizer": _recipes._paddle_quantizer,
    "_paddle_site": _recipes._paddle_site,
    "_tensorflow_activation": _recipes._tensorflow_activation,
    "_tensorflow_weight": _recipes._tensorflow_weight,
    "_transformer_activation": _recipes._transformer_activation,
    "_transformer_weight": _recipes._transformer_weight,
    "AffineOp": affine.AffineOp,
    "Affines": affine.Affines,
    "Chain": affine.Chain,
    "RangeBatching": batching.RangeBatching,
    "CallOrder": call_order.CallOrder,
    "Dataflow": dataflow.Dataflow,
    "_complete_checkpoint": high_level._complete_checkpoint,
    "InputMean": input_mean.InputMean,
    "OptimizerWatch": optimizer_watch.OptimizerWatch,
    "_Originals": originals._Originals,
    "ForwardPass": passes.ForwardPass,
    "StepCounter": passes.StepCounter,
    "Call": ports.Call,
    "Ports": ports.Ports,
    "GainGroup": repairs.GainGroup,
    "Repairs": repairs.Repairs,
    "StatisticsHold": repairs.StatisticsHold,
    "TiedChannels": repairs.TiedChannels,
    "SeenInputs": seen_inputs.SeenInputs,
    "Site": site.Site,
    "SiteAlias": site.SiteAlias,
    "_evaluate": site._evaluate,
    "Event": op_specs.Event,
    "OpQuantSpec": op_specs.OpQuantSpec,
    "Program": op_specs.OpSequence,
    "RangeSync": sync.RangeSync,
    "_Averages": sync._Averages,
    "TrainingWatch": training_watch.TrainingWatch,
    "EvenLevels": _even.EvenLevels,
    "SignOrStepGrid": _grids.SignOrStepGrid,
    "Blocks": _layouts.Blocks,
    "Groups": _layouts.Groups,
    "Tokens": _layouts.Tokens,
    "Lsq": _learned.Lsq,
    "PaddleQuanter": _paddle_quanter.PaddleQuanter,
    "StoredGrid": _paddle_quanter.StoredGrid,
    "WarnOnce": _quantizer.WarnOnce,
    "MeanMagnitude": _ranges.MeanMagnitude,
    "PairedMinMax": _ranges.PairedMinMax,
    "TunedMinMax": _ranges.TunedMinMax,
    "WindowMax": _ranges.WindowMax,
    "RunningExtremes": _running.RunningExtremes,
    "SaturationBounds": _saturation.SaturationBounds,
    "AdaptedBlock": _adapters.AdaptedBlock,
    "Adapter": _adapters.Adapter,
    "Operand": _attention.Operand,
    "QuantizedMultiHeadAttention": _attention.QuantizedMultiHeadAttention,
    "_blank": _base._blank,
    "Fold": _batch_norm.Fold,
    "FoldedOutput": _batch_norm.FoldedOutput,
    "QuantizedBatchNorm": _batch_norm.QuantizedBatchNorm,
    "TiedHead": _embedding.TiedHead,
    "OpInterceptor": _interceptor.OpInterceptor,
    "Branch": _merged.Branch,
    "MergedConv2D": _merged.MergedConv2D,
    "ReparamConv": _merged.ReparamConv,
    "ReparamWatch": _merged.ReparamWatch,
    "_Merging": _merged._Merging,
    "Precision": _precision.Precision,
    "_Reduced": _precision._Reduced,
    "FunctionalConv2D": _proxies.FunctionalConv2D,
    "FunctionalLinear": _proxies.FunctionalLinear,
    "QuantizedRectifier": _rectifier.QuantizedRectifier,
    "QuantizedGRU": _recurrent.QuantizedGRU,
    "QuantizedGRUCell": _recurrent.QuantizedGRUCell,
    "QuantizedLSTM": _recurrent.QuantizedLSTM,
    "QuantizedLSTMCell": _recurrent.QuantizedLSTMCell,
    "QuantizedSimpleRNN": _recurrent.QuantizedSimpleRNN,
    "QuantizedSimpleRNNCell": _recurrent.QuantizedSimpleRNNCell,
    "_Watch": _replaced_norms._Watch,
}

PUBLIC: dict[str, Any] = {"Distillation": Distillation, "Rule": Rule}


def __getattr__(name: str) -> Any:
    if name not in STORED:
        raise AttributeError(
            f"paddle_qat has nothing that is stored as {name!r}. If a later release pickled this "
            "model, upgrade paddle_qat."
        )
    return STORED[name]


def give_stored_names() -> None:
    for name, stored in STORED.items():
        stored.__module__, stored.__qualname__ = __name__, name
    Distillation.__module__ = Rule.__module__ = "paddle_qat"
    for package in (preprocess, quantizers, wrappers):
        for name in package.__all__:
            PUBLIC[name] = getattr(package, name)
            PUBLIC[name].__module__ = package.__name__
