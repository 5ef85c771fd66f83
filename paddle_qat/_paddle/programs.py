"""Adding ops to a static program from eager mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import paddle


@contextmanager
def building(program: paddle.static.Program) -> Iterator[None]:
    """Paddle's functions add their ops to ``program``. Initializers go to one that is dropped."""
    static_mode = paddle.base.framework._dygraph_guard(None)
    with static_mode, paddle.static.program_guard(program, paddle.static.Program()):
        yield
