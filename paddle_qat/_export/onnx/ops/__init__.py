"""The op table, one module for each family. Importing a module registers its converters."""

from . import (  # noqa: F401
    activation,
    anchors,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    recurrent,
    reduction,
    resampling,
    shape,
    spectral,
    suppression,
)
