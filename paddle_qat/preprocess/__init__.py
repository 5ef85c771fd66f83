"""Layers for the ``weight_preprocess_layer`` and ``act_preprocess_layer`` slots."""

from ._pact import PACT

__all__ = ["PACT"]
