"""Wrappers for the Linear layers whose weight is split over tensor-parallel ranks."""

from __future__ import annotations

import dataclasses

from paddle.distributed.fleet.layers.mpu.mp_layers import ColumnParallelLinear, RowParallelLinear

from .._paddle.structure import Path
from .._plugin import Role, Shards, SiteInfo
from ._weighted import WeightedWrapper


class ParallelWrapper(WeightedWrapper):
    _weight_axis = 1
    _in_dataflow = False

    @classmethod
    def _channels(cls, layer: WeightedWrapper, role: Role, path: Path) -> tuple[int, int]:
        is_split_later = isinstance(layer, RowParallelLinear) and not layer.input_is_parallel
        return -1, layer.weight.shape[0] * (layer.world_size if is_split_later else 1)

    @classmethod
    def _site_info(
        cls, layer: WeightedWrapper, name: str, role: Role, bits: int, path: Path
    ) -> SiteInfo:
        info, is_row = (
            super()._site_info(layer, name, role, bits, path),
            cls._stock is RowParallelLinear,
        )
        if not layer.is_mp or (role != "weight" and not (is_row and layer.input_is_parallel)):
            return info
        axis = 0 if role == "weight" and is_row else -1
        return dataclasses.replace(info, shards=Shards(layer.model_parallel_group.id, axis))


class QuantizedColumnParallelLinear(ParallelWrapper, ColumnParallelLinear):
    """``ColumnParallelLinear`` with the ranges that the whole weight would have.

    Examples:
        >>> from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear
        >>> layer = QuantizedColumnParallelLinear(ColumnParallelLinear(8, 8))  # doctest: +SKIP
    """

    _stock = _float_class = ColumnParallelLinear


class QuantizedRowParallelLinear(ParallelWrapper, RowParallelLinear):
    """``RowParallelLinear`` with the ranges that the whole weight and input would have.

    Examples:
        >>> from paddle.distributed.fleet.meta_parallel import RowParallelLinear
        >>> layer = QuantizedRowParallelLinear(RowParallelLinear(8, 8))  # doctest: +SKIP
    """

    _stock = _float_class = RowParallelLinear
