"""PaddleSlim's dygraph ``PTQ``: quantization after training, from the inputs that a model sees."""

from __future__ import annotations

import copy
import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import nn

from .._calibration.calibrate import calibrate
from .._checks import check_choice, check_flag, check_keywords, check_model, check_number
from .._export.api import ExportResult
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.hooks import add_hook, pre_hooks
from .._paddle.snapshot import Snapshot, eager
from .._paddle.structure import forward_signature, map_leaves
from .._planning.quantize import Model
from ._qat import QAT

_METHODS = {"KLQuantizer": None, "HistQuantizer": "percentile", "AbsmaxQuantizer": "minmax"}
_WEIGHT_TYPES = {"PerChannelAbsmaxQuantizer": "channel_wise_abs_max", "AbsmaxQuantizer": "abs_max"}
_OPTIONS = ("quant_bits", "hist_percent", "bins", "upsample_bins")


class _Recorder:
    """Keeps the model's inputs on disk. A copy of the model shares it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.count = 0

    def __deepcopy__(self, memo: Any) -> _Recorder:
        return self

    @entry_point
    def note(self, model: nn.Layer, args: Any, kwargs: Any = None) -> None:
        if is_tracing():
            return
        named = dict(forward_signature(model).bind(*args, **kwargs).arguments) if kwargs else args
        self._file.seek(0, os.SEEK_END)
        pickle.dump(
            map_leaves(named, lambda _, x: x.numpy() if paddle.is_tensor(x) else x), self._file
        )
        self.count += 1

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self.count))


def _recording_hook(layer: nn.Layer) -> str | None:
    owners = ((key, getattr(hook, "__self__", None)) for key, hook in pre_hooks(layer).items())
    return next((key for key, owner in owners if isinstance(owner, _Recorder)), None)


class PTQ:
    """Run the model that ``quantize`` returns on some batches, and then save it.

    It computes in float meanwhile. Saving quantizes and calibrates it on those batches, for
    the target that ``install`` was given.

    Args:
        activation_quantizer: ``"KLQuantizer"`` is the default method of ``calibrate``,
            ``"HistQuantizer"`` its percentile, and ``"AbsmaxQuantizer"`` the extremes.
        weight_quantizer: ``"PerChannelAbsmaxQuantizer"`` or ``"AbsmaxQuantizer"``.
        options: ``quant_bits`` for activations, and ``hist_percent``. Bin counts have no effect.

    Examples:
        >>> ptq = PTQ()
        >>> model = ptq.quantize(paddle.vision.models.LeNet())
        >>> logits = model(paddle.rand([8, 1, 28, 28]))
    """

    def __init__(
        self,
        activation_quantizer: str = "KLQuantizer",
        weight_quantizer: str = "PerChannelAbsmaxQuantizer",
        **options: Any,
    ) -> None:
        check_keywords("PTQ", options, _OPTIONS)
        method = _METHODS[check_choice("activation_quantizer", activation_quantizer, _METHODS)]
        share = check_number(
            "hist_percent", options.get("hist_percent", 0.99999), "0.5 to 1", 0.5, 1
        )
        self._calibration: dict[str, Any] = {"method": method, "percentile": 100 * share}
        kind = _WEIGHT_TYPES[check_choice("weight_quantizer", weight_quantizer, _WEIGHT_TYPES)]
        config = {"weight_quantize_type": kind, "activation_preprocess_type": None}
        self._qat = QAT(config | {"activation_bits": options.get("quant_bits", 8)})

    def quantize(
        self, model: Model, inplace: bool = False, fuse: bool = False, fuse_list: Any = None
    ) -> Model:
        """Every BatchNorm that can be folded is, whatever ``fuse`` and ``fuse_list`` say."""
        check_model(model)
        model = model if check_flag("inplace", inplace) else copy.deepcopy(model)
        if (key := _recording_hook(model)) is not None:
            del pre_hooks(model)[key]
        add_hook(model, _Recorder().note, pre=True, first=False)
        model.eval()
        return model

    def save_quantized_model(
        self, model: nn.Layer, path: str | os.PathLike[str], input_spec: Any = None
    ) -> ExportResult:
        """Write what ``QAT.save_quantized_model`` does. The model stays float."""
        check_model(model)
        layers = model.sublayers(include_self=True)
        recorded = next((layer for layer in layers if _recording_hook(layer)), None)
        hooks: Any = {} if recorded is None else pre_hooks(recorded)
        if recorded is None or not hooks[_recording_hook(recorded)].__self__.count:
            raise ValueError(
                "There is nothing to calibrate on. Call the model that PTQ.quantize returned on "
                "some batches first, and then pass that model."
            )
        unchanged = Snapshot(layers)
        try:
            batches = hooks.pop(_recording_hook(recorded)).__self__
            with eager():
                self._qat.quantize(recorded, example_inputs=next(iter(batches)))
            calibrate(recorded, batches, **self._calibration)
            return self._qat.save_quantized_model(model, path, input_spec)
        finally:
            unchanged.restore()
