"""The private names that pickles of earlier releases hold, where those have moved since."""

from __future__ import annotations

import sys

from .._paddle import layers
from .._runtime import passes, ports, site, sync
from ..wrappers import _batch_norm

_MODULES = {
    "paddle_qat.wrappers._passes": passes,
    "paddle_qat.wrappers._ports": ports,
    "paddle_qat.wrappers._site": site,
    "paddle_qat.wrappers._sync": sync,
}


def keep_old_names() -> None:
    sys.modules.update(_MODULES)
    vars(_batch_norm)["_hold"] = layers._hold
