"""Conversion of a captured PIR program to ONNX."""

from paddle_qat._export.to_onnx.converter import UnsupportedOpsError, convert
from paddle_qat._export.to_onnx.graph import MARKER_DOMAIN, MARKER_OP

__all__ = ["MARKER_DOMAIN", "MARKER_OP", "UnsupportedOpsError", "convert"]
