"""One file of an export: traced, written and checked, and again where that cures a fault."""

from __future__ import annotations

import re
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from paddle import nn

from .._files import ascii_folder
from .._loading.model import InferenceModel
from .._paddle.attributes import set_own
from .._paddle.programs import live_ops, with_inner_ops
from .._paddle.snapshot import eager, temporary_eval
from .._planning.plan import FLOAT_IS_FASTER
from .._planning.scope import named_layers
from .._runtime.control_flow import by_statement
from .._runtime.modes import sites_of, target_of
from .._runtime.ports import has_ports, ports_of
from ..wrappers._catalog import is_in_dataflow
from ..wrappers._weighted import WeightedWrapper
from . import samples
from .advice import ways_out
from .capture import Captured, CaptureError, capture
from .chains import unfolded
from .check import Checker, Comparison, ExportMismatchError, difference, has_sites_in_blocks
from .choices import probing_choices
from .companions import Companions
from .formats import Format, RefusedOpsError, RuntimeFaultError
from .lowering import Lowered, lower
from .paddle.json_format import PaddleFormat
from .paddle.legacy_format import LegacyFormat
from .rehearsal import call_orders, has_turns
from .result import ExportResult
from .runners.isolated import RunnerError

_MOST_BYTES_TO_TIME = 256 << 20
_MOST_CURES = 3


class Job(NamedTuple):
    model: nn.Layer
    arguments: list[Any]
    checks: list[samples.Check]
    companions: Companions
    by_statement: bool = False
    """Whether the trace finds sites by their places in the source."""
    trained: list[Any] | None = None
    """If export has left sites float, the outputs of the first check from before that."""


def stage(job: Job, target: Format, path: Path) -> ExportResult:
    if not target.needs_ascii_path or str(path.absolute()).isascii():
        return _write_all_forms(job, target, path)
    with ascii_folder() as folder:
        result = _write_all_forms(job, target, folder / "model")
        copies = [path.with_name(path.name + file.suffix) for file in result.files]
        result.files = [*map(shutil.copyfile, result.files, copies)]
    result.advice = result.advice and re.sub(r"\bmodel(?=\.pd)", lambda _: path.name, result.advice)
    return result


def _write_all_forms(job: Job, target: Format, path: Path) -> ExportResult:
    result = _write_around_faults(job, target, path)
    if isinstance(target, PaddleFormat) and target.emitter.stores_kernels:
        _add_legacy_form(job, target, result, path)
    return result


def _write_around_faults(job: Job, target: Format, path: Path) -> ExportResult:
    """An op whose integer kernel is faulty ships in float, if that cures it."""
    faults: list[RuntimeFaultError] = []
    with temporary_eval(job.model):
        while True:
            try:
                result = _write(job, target, path)
                break
            except RuntimeFaultError as fault:
                if target.write_more_plainly():
                    continue
                faults.append(fault)
            if not faults[-1].sites or len(faults) > _MOST_CURES:
                raise faults[0]
            with eager():
                trained = job.trained or samples.call(job.model, job.arguments, job.checks[0].feeds)
            job = job._replace(trained=trained)
            for site in faults[-1].sites:
                site.leave_float_for_now()
    for cured in faults:
        reason = f"export left it float, since {cured.problem.rstrip('.')}"
        result.float_sites |= {str(site.info): reason for site in cured.sites}
    return result


def _trace(job: Job, target: Format) -> tuple[Lowered, Captured]:
    for order in call_orders(job.model):
        order.begin()
    with temporary_eval(job.model), by_statement() if job.by_statement else nullcontext():
        lowered = lower(job.model, target.emitter)
        with probing_choices(lowered.probes):
            return lowered, capture(job.model, job.arguments, job.companions.output_names)


def _baseline(job: Job, target: Format, captured: Captured) -> Captured:
    """What the file is timed against. The ops that gains add would slow float down."""
    sites = [site for site in sites_of(job.model) if site.info.role != "weight"]
    groups = (x.tied.group for x in sites if x.tied and x.repairs.gains is not None)
    if not any(group.integer_ops or group.float_ops or group.float_layers for group in groups):
        return captured
    with temporary_eval(job.model):
        for site in sites:
            set_own(site, _repairs=site.repairs._replace(is_float=True))
        return _trace(job, target)[1]


def _write(job: Job, target: Format, path: Path) -> ExportResult:
    model, companions = job.model, job.companions
    try:
        lowered, captured = _trace(job, target)
    except CaptureError:
        if job.by_statement or not has_turns(model):
            raise
        return _write(job._replace(by_statement=True), target, path)
    if not job.by_statement and has_turns(model) and _may_miss_turns(model, captured, lowered):
        return _write(job._replace(by_statement=True), target, path)
    if broken := lowered.chains.broken:
        with unfolded(named_layers(model), broken):
            return _write(job, target, path)
    if companions.characters is not None:
        companions.characters.check(captured)
    try:
        return _write_and_check(job, target, path, lowered, captured)
    except (RefusedOpsError, RuntimeFaultError) as error:
        is_json = isinstance(target, PaddleFormat)
        error.fix = error.fix or ways_out(model, target_of(model), captured, is_json)
        raise
    except ExportMismatchError as error:
        if isinstance(model, InferenceModel):  # It has no code to look at.
            error.fix = ways_out(
                model, target_of(model), captured, isinstance(target, PaddleFormat)
            )
        raise


def _may_miss_turns(model: nn.Layer, captured: Captured, lowered: Lowered) -> bool:
    """Whether control flow may make the trace differ from the eager pass that it has repeated."""
    layers = named_layers(model)
    for op in captured.program.global_block().ops:
        for inner in with_inner_ops([op])[1:]:
            layer = layers.get(captured.layer_of(inner), model)
            is_repeated = has_ports(layer) and len(ports_of(layer).calls) > 1
            if "pd_op.while" in (op.name(), inner.name()) or is_repeated:
                return True
    return has_sites_in_blocks(captured, lowered.probes)


def _write_and_check(
    job: Job, target: Format, path: Path, lowered: Lowered, captured: Captured
) -> ExportResult:
    model, checks = job.model, job.checks
    target.metadata = job.companions.metadata
    files = target.write(captured, path, checks[0].feeds)

    ops = with_inner_ops(live_ops(captured.program, captured.outputs))
    checker = Checker(model, target, captured, lowered.probes)

    def compare(check: samples.Check, trained: list[Any] | None = None) -> Comparison:
        def run_model() -> list[Any]:
            return captured.in_order(samples.call(model, job.arguments, check.feeds))

        return checker.compare(run_model, check.feeds, trained and captured.in_order(trained))

    try:
        with eager():
            gaps = [compare(checks[0], job.trained), *map(compare, checks[1:])]
    except RunnerError as error:
        raise RuntimeFaultError(f"{target.runtime} cannot run this model ({error}).") from None
    layers, (integer, conversions) = named_layers(model), target.kernels()
    ran = {site for site, _ in lowered.probes if not isinstance(site, str)}
    unused = {
        str(s.info) for s in sites_of(model) if s.info.role != "weight" and s.is_on and s not in ran
    }
    unused -= {str(site.info) for site in ran}
    used = {captured.layer_of(op) for op in ops}
    lowered.note_float_copies(captured)
    weighted = [name for name, layer in layers.items() if is_in_dataflow(layer) and name in used]
    own = {id(p): p for layer in layers.values() for p in layer.parameters(include_sublayers=False)}
    float_size, speed = 4 * sum(int(parameter.size) for parameter in own.values()), None
    has_integers = integer or FLOAT_IS_FASTER in lowered.float_sites.values()
    if has_integers and float_size <= _MOST_BYTES_TO_TIME:
        with suppress(RunnerError):  # Only the float graph is new to the runtime.
            speed = target.speed(_baseline(job, target, captured), checks[0].feeds)
    return ExportResult(
        files=files,
        size=(size := sum(file.stat().st_size for file in files)),
        float_size=float_size,
        speed=speed.over_float if speed else None,
        slowest_ops=speed.slowest_ops if speed else {},
        difference=gaps[0].difference,
        relative_difference=gaps[0].relative_difference,
        error=gaps[0].error,
        quantization_error=gaps[0].quantization_error,
        checked_on=checks[0].origin,
        integer_layers=[name for name in weighted if name in integer],
        float_layers=[name for name in weighted if name not in integer],
        float_sites={k: why for k, why in lowered.float_sites.items() if k not in unused},
        conversions=conversions,
        equalised_sites=[
            str(x.info) for x in sites_of(model) if x.repairs.gains is not None and x.is_on
        ],
        oldest_runtime=target.oldest_runtime,
        advice=target.remark
        or _advice(
            target, [layers[name] for name in weighted if name not in integer], size < float_size
        ),
    )


def _add_legacy_form(job: Job, written: PaddleFormat, result: ExportResult, prefix: Path) -> None:
    """A ``.pdmodel`` beside the ``.json``. Loaders expect both to have the one ``.pdiparams``."""
    legacy, apart = LegacyFormat(), prefix.parent / ".legacy" / prefix.name
    legacy.stamp = written.stamp
    try:
        found = _write(job, legacy, apart)
        before = [each.run(job.checks[0].feeds) for each in (written, legacy)]
        written.write_with(legacy.write_beside(prefix, written.parameters))
        for each, outputs in zip((written, legacy), before):
            if (gap := difference(each.run(job.checks[0].feeds), outputs)[1]) > 1e-3:
                raise ExportMismatchError(f"sharing its parameters moves its outputs by {gap:.1%}")
    except Exception as error:  # Whatever it is, the ``.json`` form has passed its check.
        written.write_with({})
        problem = (
            str(error).replace(" Nothing was written.", "").removesuffix(getattr(error, "fix", ""))
        )
        remark = (
            f"{prefix.name}.pdmodel, which would run on integers, was left out. {problem}".strip()
        )
    else:
        remark, result.integer_layers = found.advice or "", found.integer_layers
        result.float_layers = found.float_layers
        result.files.append(Path(f"{prefix}.pdmodel"))
    result.size = sum(file.stat().st_size for file in result.files)
    result.advice = "\n".join(filter(None, (written.remark, remark))) or None


def _advice(target: Format, float_layers: list[nn.Layer], is_smaller: bool) -> str | None:
    wrapped = [layer for layer in float_layers if isinstance(layer, WeightedWrapper)]
    if wrapped and isinstance(target, PaddleFormat):
        gain = (
            "smaller than float, not faster"
            if is_smaller
            else "neither smaller than float nor faster"
        )
        fix = "end the path in .onnx" if any(map(target_of, wrapped)) else "quantize with a target"
        return f"This file is {gain}. For speed, {fix}."
    convolutions = [layer for layer in wrapped if isinstance(layer, nn.Conv2D)]
    if any(not (layer._rounds_bias or target_of(layer)) for layer in convolutions):
        return (
            "Convolutions need quantized outputs to run on integers: give quantize example_inputs."
        )
    return None
