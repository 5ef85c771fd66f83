"""Refusing settings that a target cannot run."""

from __future__ import annotations

from .._config.targets import TARGETS, Target
from .._runtime.site import Site
from ..quantizers import IntGrid, Quantizer
from ..quantizers._layouts import Blocks, Groups

BLOCK_SIZES = (16, 32, 64, 128, 256)


def check_recipe(target: Target, recipe: str) -> None:
    if recipe not in target.recipes:
        able = [repr(each.name) for each in TARGETS.values() if recipe in each.recipes]
        raise ValueError(
            f"target={target.name!r} cannot run recipe={recipe!r}. Choose one of "
            f"{', '.join(map(repr, target.recipes))}, or the target {' or '.join(able)}, or leave "
            "out target."
        )


def check_site(target: Target, site: Site, in_blocks: bool) -> None:
    is_weight, quantizer = site.info.role == "weight", site.quantizer
    setting, plugin = ("weight", "weight") if is_weight else ("activation", "act")
    allowed = target.weight_bits if is_weight else target.activation_bits
    bits = own if isinstance(own := getattr(quantizer, "bits", None), int) else site.info.bits
    refusal = f"target={target.name!r} cannot run"
    if bits not in allowed:
        choice = f"from {allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else f"of {allowed[0]}"
        raise ValueError(
            f"{refusal} {bits} bits on {site.info}. Choose {setting}_bits {choice} or None, or "
            "leave out target."
        )
    if in_blocks and (not is_weight or len(site.info.weight_shape or ()) == 2):
        if block_size(site) is None:
            raise ValueError(
                f"{refusal} the quantizer on {site.info} with recipe='transformer'. Its kernel "
                "takes activation_bits of 8 or None with the recipe's own quantizer, and weights "
                f"of 2 to 8 bits on a symmetric IntGrid, with a group_size among {BLOCK_SIZES}."
            )
    elif not gives_integers(site):
        ranges = "for the tensor or each channel" if is_weight else "that is stored, for the tensor"
        what = quantizer.scheme if isinstance(quantizer, Quantizer) else type(quantizer).__name__
        raise ValueError(
            f"{refusal} the quantizer on {site.info} ({what}). As {plugin}_quantize_layer, choose "
            f"None, a Quantizer on an IntGrid with a range {ranges}, or a layer of your own "
            "with an integer_grid method. Or leave out target."
        )
    if site.info.symmetric and isinstance(quantizer, Quantizer) and not quantizer.grid.symmetric:
        raise ValueError(
            f"{refusal} an asymmetric grid on {site.info}: it has no zero points. As "
            f"{plugin}_quantize_layer, choose None or a Quantizer on IntGrid({bits})."
        )


def gives_integers(site: Site) -> bool:
    quantizer = site.quantizer
    if not isinstance(quantizer, Quantizer):
        return hasattr(quantizer, "integer_grid")
    if not isinstance(quantizer.grid, IntGrid) or quantizer.layout or quantizer.mode == "aqt":
        return False
    if site.info.role == "weight":
        rank, axis = len(site.info.weight_shape or ()), quantizer.range.axis
        return axis is None or axis % rank == site.info.channel_axis
    return not (quantizer.per_channel or quantizer.range.dynamic)


def block_size(site: Site | None) -> int | None:
    """If the site rounds as the operand of a kernel on blocks does."""
    quantizer = site and site.quantizer
    if site is None or site.target is None or not isinstance(quantizer, Quantizer):
        return None
    layout, grid = quantizer.layout, quantizer.grid
    if not isinstance(layout, (Blocks, Groups)) or layout.size not in BLOCK_SIZES:
        return None
    if isinstance(layout, Blocks):
        return layout.size if grid == IntGrid(8, narrow=True) else None
    is_even = isinstance(grid, IntGrid) and grid.symmetric and grid.bits > 1
    return layout.size if is_even and layout.axis == site.info.channel_axis else None
