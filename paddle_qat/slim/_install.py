"""Making ``import paddleslim`` give this package's classes."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

from .._checks import check_keywords
from . import _config
from ._ptq import PTQ
from ._qat import QAT

_MODULES = ("", ".dygraph", ".dygraph.quant", ".dygraph.quant.qat", ".dygraph.quant.ptq")


def install(**config: Any) -> None:
    """Call this before a suite imports PaddleSlim, in its training and its export script alike.

    ``paddleslim.QAT`` and ``paddleslim.PTQ``, also under ``paddleslim.dygraph.quant``, are then
    these. If the real PaddleSlim can be imported, the rest of it stays.

    Args:
        config: Defaults for every ``QAT``, which its own config overrides. ``target`` is as for
            ``paddle_qat.quantize``. ``input_shapes`` has a shape for each argument of ``forward``,
            or a dict of shapes where that argument is a dict.

    Examples:
        >>> install(target="onnxruntime", input_shapes=[[1, 3, 224, 224]])
    """
    check_keywords("install", config, _config.DEFAULTS)
    earlier, _config.installed = _config.installed, {}
    try:
        checked = QAT(config).config
    except Exception:
        _config.installed = earlier
        raise
    _config.installed = {key: checked[key] for key in config}
    for suffix in _MODULES:
        vars(_module(f"paddleslim{suffix}")).update(QAT=QAT, PTQ=PTQ)


def _module(name: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except Exception:  # PaddleSlim is missing, or does not load on this Paddle.
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
    parent, _, leaf = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], leaf, module)
    return module
