"""Turning measurements into things to do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .._checks import first_few, shown
from .._runtime.site import Site
from ..quantizers import Fixed
from .inventory import Switch, has_int_grid, op_name, rule_for

Row = dict[str, Any]

# A site with this much better a signal-to-noise ratio than the worst is not to blame.
_BLAMELESS_DB = 10
_MOSTLY_CLIPPING = 0.9
_COLLAPSED_ALPHA = 1e-3
_COLLAPSED_SHARE_OF_PEAK = 0.02


def advise(
    rows: dict[Site, Row], groups: dict[str, list[Switch]], ranking: list[Row], model_error: float
) -> list[Row]:
    """Each piece has a ``kind``, a ``layer``, a ``message``, and ``code`` to paste or ``None``."""
    advice = []
    if ranking and ranking[0]["harm"] > 0:
        worst = ranking[0]
        own = {site: rows[site] for site in groups[worst["layer"]] if isinstance(site, Site)}
        advice.append(_worst_layer(worst, own, model_error))
    advice += _unseen_ranges([row for site, row in rows.items() if _is_needed(site, row)])
    answers_for = {site: name for name, sites in reversed(groups.items()) for site in sites}
    for site, row in rows.items():
        advice += _site_advice(answers_for[site], row)
    return advice


def _piece(kind: str, layer: str, message: str, code: object = None) -> Row:
    return {"kind": kind, "layer": layer, "message": message, "code": code and str(code)}


def _tensor(row: Row) -> str:
    call = f" (call {row['call']})" if row["call"] else ""
    return f"the {row['weight'] or row['role']} of {shown(op_name(row['layer'], row['op']))}{call}"


def _quality(row: Row) -> float:
    if row["not_finite"]:
        return -math.inf
    return math.inf if row["snr_db"] is None else row["snr_db"]


def _worst_layer(worst: Row, rows: dict[Site, Row], model_error: float) -> Row:
    name = worst["layer"]
    if not rows:
        message = f"The reduced precision of {shown(name)} does the most harm. Widen its format."
        return _piece("worst_layer", name, message)
    noisiest = min(rows.values(), key=_quality)
    settings: Row = {}
    for site, row in rows.items():
        if _quality(row) <= _quality(noisiest) + _BLAMELESS_DB:
            settings |= _remedy(site, row)
    message = f"Layer {shown(name)} does the most harm" if name else "The model does harm"
    if math.isfinite(worst["output_error"]) and math.isfinite(model_error):
        message += (
            f": alone it gives an output error of {worst['output_error']:.3g}, against "
            f"{model_error:.3g} for all layers together"
        )
    if noisiest["not_finite"]:
        message += f". The plug-ins on {_tensor(noisiest)} turn finite values into NaN or infinity"
    elif noisiest["snr_db"] is not None:
        message += f". Its noisiest tensor is {_tensor(noisiest)}, at {noisiest['snr_db']:.1f} dB"
    if _is_clipping(noisiest):
        message += (
            f", nearly all from clipping {noisiest['clipped']:.2%} of its values: widen its range, "
            "or calibrate on data like this. Failing that, add this rule after your others."
        )
    else:
        message += ". Add this rule after your others."
    return _piece("worst_layer", name, message, rule_for(name, **settings))


def _is_clipping(row: Row) -> bool:
    return (row["clipping_noise"] or 0) > _MOSTLY_CLIPPING


def _remedy(site: Site, row: Row) -> Row:
    """The next safer setting: the recipe's own quantizer at 8 bits, and from there float."""
    is_weight, quantizer = row["role"] == "weight", site.quantizer
    bits, prefix = ("weight_bits", "weight") if is_weight else ("activation_bits", "act")
    is_plugged_in = (
        not has_int_grid(quantizer)
        or (isinstance(quantizer.range, Fixed) and site.info.bounds is None)
        or row["bits"] != site.info.bits
        or f"{prefix}_quantize_layer" in (row["rule"] or "")
    )
    # A plug-in ignores the bits, and more bits do not undo what a preprocess does.
    settings: Row = {f"{prefix}_quantize_layer": None} if is_plugged_in else {}
    if row["preprocess"] and (row["alpha"] is None or _is_clipping(row)):
        settings[f"{prefix}_preprocess_layer"] = None
    return {bits: 8} | settings if settings or row["bits"] < 8 else {bits: None}


def _is_needed(site: Site, row: Row) -> bool:
    return not site.is_optional or bool(row.get("values"))


def _unseen_ranges(rows: list[Row]) -> list[Row]:
    unseen = [row for row in rows if row["unseen"]]
    if not unseen:
        return []
    message = (
        f"No range has been seen for {first_few(map(_tensor, unseen))}. They pass "
        "values on in float, so the model looks better than it is. Train it, or calibrate it."
    )
    code = "paddle_qat.calibrate(model, batches)"
    return [_piece("unseen_range", unseen[0]["layer"], message, code)]


def _site_advice(name: str, row: Row) -> Iterator[Row]:
    if row["alpha"] is not None:
        yield from _pact_advice(name, row)
    if row.get("outliers"):
        yield _outlier_advice(name, row)
    if row.get("read_in_float"):
        message = (
            f"The model also reads {_tensor(row)} without its quantizer, through a tie or a "
            "functional op, so it needs a float copy too. Make that use a call of a quantized "
            "layer, or keep just the float copy with this rule."
        )
        yield _piece("weight_read_in_float", name, message, rule_for(name, weight_bits=None))


def _pact_advice(name: str, row: Row) -> Iterator[Row]:
    alpha, peak = row["alpha"], row.get("peak", 0)
    setting = "weight_preprocess_layer" if row["role"] == "weight" else "act_preprocess_layer"
    restart = _with_source(name, f"{setting}=PACT(alpha=None)")
    if alpha < _COLLAPSED_SHARE_OF_PEAK * peak if peak else alpha <= _COLLAPSED_ALPHA:
        reach = f", though values reach {peak:.3g}" if peak else ""
        message = (
            f"PACT's alpha on {_tensor(row)} has collapsed to {alpha:.3g}{reach}. Lower its "
            "learning rate or regularizer, and start it again from the data."
        )
        yield _piece("pact_collapsed", name, message, restart)
    elif 0 < peak < alpha / 2 and not row["unseen"]:
        message = (
            f"PACT's alpha on {_tensor(row)} is {alpha:.3g}, but values reach only {peak:.3g}. "
            "It never clips, so it gets no gradient. Start it from the data."
        )
        yield _piece("pact_never_clips", name, message, restart)


def _outlier_advice(name: str, row: Row) -> Row:
    channels, bits = row["outliers"]["channels"], row["bits"]
    message = (
        f"In {_tensor(row)}, channel{'s' * (len(channels) > 1)} {', '.join(map(str, channels))} "
        f"reach{'es' * (len(channels) == 1)} up to {row['outliers']['ratio']:.0f} times the median "
        "channel, which leaves the others few levels. "
    )
    if row["role"] == "weight":
        quantizer = f"Quantizer(IntGrid({bits}, narrow=True), MinMax(), per_channel=True)"
        code = _with_source(name, f"weight_quantize_layer={quantizer}")
        return _piece("outlier_channels", name, message + "Give each channel its own range.", code)
    rule = rule_for(name, activation_bits=8 if bits < 8 else None)
    fix = "Give it 8 bits." if bits < 8 else "If the layer ranks high, leave this tensor float."
    return _piece("outlier_channels", name, message + fix, rule)


def _with_source(name: str, setting: str) -> str:
    """A rule as code. The ``repr`` of a plug-in shows its state, not how it is built."""
    return f"{repr(rule_for(name))[:-1]}, {setting})"
