"""Conversion of a captured PIR program to ONNX."""

from .converter import UnsupportedOpsError, convert
from .graph import MARKER_DOMAIN, MARKER_OP

__all__ = ["MARKER_DOMAIN", "MARKER_OP", "UnsupportedOpsError", "convert"]
