"""Conversion of a captured PIR program to ONNX."""

import logging

from .builder import MARKER_DOMAIN, MARKER_OP
from .converter import UnsupportedOpsError, convert

__all__ = ["MARKER_DOMAIN", "MARKER_OP", "UnsupportedOpsError", "convert"]

# Paddle turns on INFO for the root logger, at which each pass would tell what it did.
_logger = logging.getLogger("onnx_ir")
_logger.setLevel(_logger.level or logging.WARNING)
