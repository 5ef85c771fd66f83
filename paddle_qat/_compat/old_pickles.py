"""The upgrader of pickles: every name and every form of state that only earlier releases wrote."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import paddle

from .._paddle.attributes import set_own
from .pickles import PUBLIC, STORED

State = dict[str, Any]

MODULES = {
    "_config.recipes": (
        "Recipe _default_activation _default_weight _paddle_quantizer _paddle_site "
        "_tensorflow_activation _tensorflow_weight _transformer_activation _transformer_weight"
    ),
    "_config.rules": "Rule",
    "_config.settings": "Settings",
    "_config.targets": "_named",
    "_distillation": "Distillation",
    "_finetuning.distillation": "Distillation",
    "_kernels.spec": "Rounding",
    "_loading.model": (
        "Block Device Dtype If InferenceModel Instruction Interface Several Sizes Slot Stored While"
    ),
    "_paddle.layers": "_hold",
    "_paddle.threads": "_Local",
    "_planning.folding": "LateFolds",
    "_planning.origin": "Contents Origin",
    "_planning.plan": "Skip",
    "_planning.planner": "Request",
    "_plugin": "Shards SiteInfo",
    "_recipes": (
        "Recipe _block_activation _block_weight _default_activation _default_weight "
        "_paddle_quantizer _paddle_site _tensorflow_activation _tensorflow_weight "
        "_transformer_activation _transformer_weight"
    ),
    "_rules": "Rule",
    "_runtime.affine": "AffineOp Affines Chain Term",
    "_runtime.banking": "Banking",
    "_runtime.batching": "RangeBatching",
    "_runtime.call_order": "CallOrder",
    "_runtime.dataflow": "Dataflow",
    "_runtime.input_mean": "InputMean",
    "_runtime.optimizer_watch": "OptimizerWatch",
    "_runtime.originals": "_Originals",
    "_runtime.passes": "ForwardPass StepCounter",
    "_runtime.ports": "Call Ports",
    "_runtime.repairs": "Repairs StatisticsHold",
    "_runtime.seen_inputs": "SeenInputs",
    "_runtime.site": "Site SiteAlias _evaluate",
    "_runtime.steps": "Event OpQuantSpec Program Step",
    "_runtime.sync": "RangeSync _Averages",
    "_settings": "Settings",
    "preprocess._pact": "PACT",
    "quantizers._even": "EvenLevels",
    "quantizers._formats": "AqtGrid FloatGrid",
    "quantizers._get_bounds": "GetBounds",
    "quantizers._grids": "IntGrid SignOrStepGrid",
    "quantizers._layouts": "Blocks Groups Tokens",
    "quantizers._learned": "Learned Lsq",
    "quantizers._published": "DSQ DoReFa",
    "quantizers._quantizer": "Binary Notice Quantizer WarnOnce",
    "quantizers._ranges": (
        "Fixed MeanMagnitude MinMax MovingAverage PairedMinMax TunedMinMax WindowMax"
    ),
    "quantizers._saturation": "SaturationBounds",
    "quantizers._window": "Window",
    "wrappers._adapters": "AdaptedBlock Adapter",
    "wrappers._attention": "Operand QuantizedMultiHeadAttention",
    "wrappers._base": "_blank",
    "wrappers._batch_norm": "Fold FoldedOutput Handover QuantizedBatchNorm _hold",
    "wrappers._dense": (
        "QuantizedConv1D QuantizedConv1DTranspose QuantizedConv2D QuantizedConv2DTranspose "
        "QuantizedConv3D QuantizedConv3DTranspose QuantizedLinear"
    ),
    "wrappers._embedding": "QuantizedEmbedding TiedHead",
    "wrappers._functional": "QuantizedAdd QuantizedConcat QuantizedMatmul QuantizedMultiply",
    "wrappers._host": "Host",
    "wrappers._interceptor": "OpInterceptor",
    "wrappers._merged": "Branch HeirWatch MergedConv2D ReparamConv ReparamWatch _Heir _Merging",
    "wrappers._parallel": "QuantizedColumnParallelLinear QuantizedRowParallelLinear",
    "wrappers._passes": "ForwardPass StepCounter",
    "wrappers._ports": "Call Ports",
    "wrappers._precision": "Precision _Reduced",
    "wrappers._proxies": "FunctionalConv2D FunctionalLinear",
    "wrappers._rectifier": "QuantizedRectifier",
    "wrappers._recurrent": (
        "QuantizedGRU QuantizedGRUCell QuantizedLSTM QuantizedLSTMCell QuantizedSimpleRNN "
        "QuantizedSimpleRNNCell"
    ),
    "wrappers._replaced_norms": "_Watch",
    "wrappers._site": "Site _evaluate",
    "wrappers._sync": "RangeSync",
    "wrappers._twins": "FunctionalConv2D FunctionalLinear",
}
"""Up to 0.2.0, a pickle named each class and function in the module where it then was."""

_RENAMED = {
    "Banking": "RangeBatching",
    "Handover": "FoldedOutput",
    "HeirWatch": "ReparamWatch",
    "Host": "OpInterceptor",
    "Notice": "WarnOnce",
    "Step": "OpQuantSpec",
    "Term": "AffineOp",
    "Window": "SaturationBounds",
    "_Heir": "ReparamConv",
}


def _rename(state: State, **names: str) -> None:
    for old in names.keys() & state.keys():
        state[names[old]] = state.pop(old)


def _add_zeros(state: State, name: str, like: str, rows: int | None = None) -> None:
    buffers = state["_buffers"]
    if name not in buffers and like in buffers:
        buffers[name] = paddle.zeros_like(buffers[like][:rows])


def _upgrade_call(state: State) -> None:
    _rename(state, lent="applied_by_readers")
    if maker := state.pop("sole_maker", None):
        set_own(state["source"], _sole_maker=maker)


_UPGRADES: dict[str, Callable[[State], None]] = {
    "Call": _upgrade_call,
    "DSQ": functools.partial(_add_zeros, name="started", like="start", rows=1),
    "GetBounds": functools.partial(_add_zeros, name="started", like="bound"),
    "InputMean": functools.partial(_add_zeros, name="drift", like="sums"),
    "MergedConv2D": functools.partial(_rename, _heir="_reparam_conv"),
    "MovingAverage": functools.partial(_add_zeros, name="anchor", like="profile", rows=2),
    "ReparamConv": functools.partial(_rename, _estate="_merged_from"),
    "ReparamWatch": functools.partial(_rename, _host="_parent", _twin="_proxy"),
}
"""By stored name. Each changes an object's attributes in place, and leaves present ones alone."""


def successor(name: str) -> Any:
    name = _RENAMED.get(name, name)
    return STORED[name] if name in STORED else PUBLIC[name]


def _module(name: str) -> types.ModuleType:
    """The present module of that name, or else an empty one."""
    folders = getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", [])
    if PathFinder.find_spec(name, folders):
        return importlib.import_module(name)
    return sys.modules.setdefault(name, types.ModuleType(name))


def _upgrading(upgrade: Callable[[State], None]) -> Callable[[Any, State], None]:
    def set_state(self: Any, state: State) -> None:
        upgrade(state)
        vars(self).update(state)

    return set_state


def accept_old_pickles() -> None:
    for module, names in MODULES.items():
        present = vars(_module(f"paddle_qat.{module}"))
        for name in names.split():
            present.setdefault(name, successor(name))
    for name, upgrade in _UPGRADES.items():
        successor(name).__setstate__ = _upgrading(upgrade)
