"""PaddleSlim's dygraph ``QAT`` and ``PTQ``, on this package's engine."""

from ._install import install
from ._ptq import PTQ
from ._qat import QAT

__all__ = ["PTQ", "QAT", "install"]
