"""Recognising the second run of a recomputed block, which must not update anything again."""

from __future__ import annotations

import sys
from types import FrameType


def is_recomputing() -> bool:
    # Paddle has no flag for it, and the arguments are the same, so only the stack can tell.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("backward", "unpack") and "recompute" in code.co_filename:
            return True
        frame = frame.f_back
    return False
