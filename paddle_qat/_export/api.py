"""``export``: write a model, check the file, and say what was written."""

from __future__ import annotations

import functools
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle import nn

from .._checks import check_model, check_not_translated, first_few
from .._files import ascii_folder, publish, staging_folder
from .._paddle.attributes import get_own
from .._paddle.programs import live_ops, with_inner_ops
from .._paddle.snapshot import Snapshot, eager, temporary_eval
from .._planning.quantize import TRACE_WATCHES
from .._planning.scope import named_layers
from .._runtime.control_flow import by_statement
from .._runtime.modes import notice_edits, sites_of, target_of
from ..wrappers._adapters import adapters_merged
from ..wrappers._catalog import is_in_dataflow
from ..wrappers._weighted import WeightedWrapper
from . import samples
from .advice import ways_out
from .capture import Captured, CaptureError, capture
from .chains import unfolded
from .check import Checker, Comparison, ExportMismatchError, difference, has_sites_in_blocks
from .choices import probing_choices
from .companions import Companions, companions_of, own_spec
from .destination import Destination
from .forecast import foreseeing_refusals
from .format_choice import choose_format
from .formats import Format, RefusedOpsError, RuntimeFaultError
from .lowering import Lowered, lower, use_plain_batch_norm
from .paddle.json_format import PaddleFormat
from .paddle.legacy_format import LegacyFormat
from .processor import processor_kind
from .rehearsal import call_orders, check_stateless, has_turns, rehearse
from .runners.isolated import RunnerError

_MOST_BYTES_TO_TIME = 256 << 20
_FAR_FROM_FLOAT = 0.25
_MOST_CURES = 3

TRACE_WATCHES.append(foreseeing_refusals)


@dataclass
class ExportResult:
    """What ``export`` wrote, and how it compared with the model."""

    files: list[Path]
    size: int
    """Bytes of the files. Where both formats were written, all but ``files`` is of the ONNX one."""
    float_size: int
    """Bytes of the model's own parameters in float32."""
    difference: float
    """The largest difference between an output of the file and that of the model."""
    relative_difference: float
    """The same, over the largest value of that output."""
    integer_layers: list[str]
    """The layers that the target runs as integer kernels on this machine."""
    float_layers: list[str]
    """The other convolutions and Linear layers."""
    float_sites: dict[str, str]
    """Each site that does not ship as integers, and why."""
    advice: str | None
    """What the file needs to run correctly, or what would plainly make it faster."""
    conversions: dict[str, int] = field(default_factory=dict)
    """For each float op, how many conversions to or from integers the runtime makes for it."""
    error: float = 0.0
    """The root mean square of the file's difference from the model, over the output's spread."""
    quantization_error: float = 0.0
    """The same for the model's difference from its float self."""
    checked_on: str = ""
    """The inputs that those two were measured on."""
    equalised_sites: list[str] = field(default_factory=list)
    """Those whose channels ``calibrate`` gave gains, which the weights behind them make up for."""
    oldest_runtime: str | None = None
    """The oldest version that loads the file, such as ``"ONNX Runtime 1.18"``, if it is known."""
    speed: float | None = None
    """Over the same graph in float, in the target's runtime, on one thread of this machine and the
    inputs of the check. ``None`` for a file with no integer kernel, of a model over 256 MB, or for
    a runtime that is not here."""
    processor: str = field(default_factory=processor_kind)
    slowest_ops: dict[str, float] = field(default_factory=dict)
    """Their shares of the time, for a file that is slower than float in ONNX Runtime."""

    def _speed_lines(self) -> list[str]:
        if self.speed is None:
            return []
        lines = [f"speed: {self.speed:.2f} times float, on one thread of {self.processor}"]
        if self.slowest_ops:
            shares = (f"{op} ({share:.0%})" for op, share in self.slowest_ops.items())
            lines.append(f"most time goes to {', '.join(shares)}")
        if self.speed < 1:
            lines.append(
                "That is no faster. Small inputs and narrow layers gain little: pass inputs= of "
                "the real size, skip the narrow layers with a Rule, or try another target."
            )
        return lines

    def __str__(self) -> str:
        layers = len(self.integer_layers) + len(self.float_layers)
        ratio = f", {self.size / self.float_size:.3f} of float" if self.float_size else ""
        first = self.files[0]
        own = first.name if first.suffix.lower() == ".onnx" else f"{first.stem}."
        count = sum(
            file.name.startswith(own) and file.suffix not in (".yaml", ".yml")
            for file in self.files
        )
        others = "".join(f"; and {file}" for file in self.files[count:])
        lines = [
            f"wrote {', '.join(map(str, self.files[:count]))}: {self.size:,} bytes{ratio}{others}",
            f"error over the output's spread, on {self.checked_on}: the file is {self.error:.2%} "
            f"from the model, and the model {self.quantization_error:.2%} from float",
            f"integer kernels: {len(self.integer_layers)} of {layers} layers",
        ]
        if self.integer_layers and self.float_layers:
            lines.append(f"float kernels: {', '.join(self.float_layers)}")
        if self.conversions:
            causes = first_few(f"{op} ({count})" for op, count in self.conversions.items())
            total = sum(self.conversions.values())
            lines.append(f"conversions between integers and float: {total}, for {causes}")
        lines += self._speed_lines()
        lines += [f"equalised: {first_few(self.equalised_sites)}"] if self.equalised_sites else []
        lines += [f"it needs {self.oldest_runtime} or later"] if self.oldest_runtime else []
        lines += [self.advice] if self.advice else []
        lines += [f"not integer: {site}: {why}" for site, why in self.float_sites.items()][:5]
        if len(self.float_sites) > 5:
            lines.append(f"and {len(self.float_sites) - 5} more in float_sites")
        return "\n".join(lines)


def export(
    model: nn.Layer,
    path: str | os.PathLike[str],
    input_spec: Any = None,
    *,
    inputs: Any = None,
    metadata: Mapping[str, str] | None = None,
    output_names: Sequence[str] | None = None,
    signed_weights: bool | None = None,
    opset: int | None = None,
) -> ExportResult:
    """Write ``model`` for inference, run the file beside it, and return what was found.

    The model stays as it is. Nothing is written unless the file matches it.

    Args:
        path: An ONNX file if it ends in ``.onnx``. Otherwise the prefix of a Paddle inference
            model. That runs on integers if the model's target is ``"paddle"``, and is otherwise
            small but no faster than float.
        input_spec: An ``InputSpec`` or an example tensor for each argument of ``forward``.
            A size of ``None`` is dynamic; an example tensor fixes every size. A model from
            ``load_inference_model`` knows its own.
        inputs: Real inputs for the check. By default the example tensors, or else a few that the
            model saw in ``calibrate`` or ``quantize``, or else random ones.
        metadata: Strings to store in an ONNX file, such as RapidOCR's ``"character"``.
        output_names: By default the keys of a dict of outputs, or those of the file that was
            loaded, or else ``output_0`` and so on. A name that is a key names that key's value.
        signed_weights: Whether 8-bit weights are int8 or uint8. int8 is faster, but on x86
            without VNNI its sums saturate in some layers. By default only those get uint8.
        opset: That of an ONNX file, from 13 to 21. By default 21, or 17 for TensorRT.

    Examples:
        >>> model, images = paddle.vision.models.LeNet(), paddle.rand([8, 1, 28, 28])
        >>> model = paddle_qat.calibrate(paddle_qat.quantize(model, images), [images])
        >>> result = export(model, "model.onnx", [paddle.static.InputSpec([None, 1, 28, 28])])
        >>> result.integer_layers  # With one input channel, the first layer is faster in float.
        ['features.3', 'fc.0', 'fc.1', 'fc.2']
    """
    check_model(model)
    path = check_path(path)
    name, chosen = choose_format(model, path, signed_weights, opset)
    companions = companions_of(model, path.suffix.lower() == ".onnx", metadata, output_names)
    input_spec = own_spec(model) if input_spec is None else input_spec
    return export_all(model, path.parent, {name: chosen}, input_spec, inputs, companions)[0]


def check_path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a Path, got {path!r}.")
    if os.path.basename(path) in ("", ".", ".."):
        raise ValueError(f"path must name a file, such as 'out/model.onnx', got {str(path)!r}.")
    return Path(path).expanduser()


def export_all(
    model: nn.Layer,
    folder: Path,
    targets: dict[str, Format],
    input_spec: Any,
    inputs: Any,
    companions: Companions,
    left_out: Sequence[str] = (),
) -> list[ExportResult]:
    """Write each file name of ``targets`` in its format: all of them, or none."""
    check_model(model)
    for name, layer in named_layers(model).items():
        check_not_translated(name, layer)
    if not all(site.enabled for site in sites_of(model)):
        raise ValueError("export was called inside paddle_qat.disabled(model). Leave it first.")
    if not paddle.in_dynamic_mode():
        raise RuntimeError("export needs dynamic mode. Call paddle.disable_static() first.")
    arguments, examples = samples.read_spec(input_spec)
    given = examples if inputs is None else samples.read_inputs(model, inputs, arguments)
    programs = {name: name + target.program_suffix for name, target in targets.items()}
    configs = companions.configs_for(programs.values())
    survey = functools.partial(Destination, folder, programs, configs, companions.sources, left_out)
    for target in targets.values():
        target.stamp = survey().stamp
    notice_edits(model)
    with (
        # Under FLAGS_enable_pir_api=0 Paddle would trace into its legacy kind of program.
        paddle.pir_utils.DygraphPirGuard(),
        staging_folder(folder) as staging,
        _whole(model),
        adapters_merged(model, is_checked=True) as adapters,
        temporary_eval(model),
        paddle.no_grad(),
    ):
        use_plain_batch_norm(model)
        with eager():
            checks = samples.choose(model, arguments, given)
            check_stateless(model, arguments, checks[0].feeds)
            rehearse(model, arguments, checks[0].feeds)
            for feeds, _ in checks[1:] if adapters else ():  # Any may show that one is no Linear.
                samples.call(model, arguments, feeds)
        job = _Job(model, arguments, checks, companions)
        results = [_stage(job, target, staging / name) for name, target in targets.items()]
        destination = survey()  # Again, since the check may have taken minutes.
        destination.warn()
        for name, content in destination.configs.items():
            (staging / name).write_bytes(content)
            results[-1].files.append(staging / name)
        publish([file for result in results for file in result.files], folder, destination.stale)
    results[-1].files += map(Path, destination.kept)
    for result in results:
        result.files[:] = [folder / file.name for file in result.files]
    if (remark := _far_from_float(results[-1])) is not None:
        results[-1].advice = "\n".join(filter(None, (remark, results[-1].advice)))
        if inputs is not None:
            warnings.warn(remark, stacklevel=3)
    return results


def _far_from_float(result: ExportResult) -> str | None:
    if result.checked_on == samples.RANDOM or not result.quantization_error > _FAR_FROM_FLOAT:
        return None
    return (
        f"The quantized model is far from float: on {result.checked_on} its outputs are "
        f"{result.quantization_error:.0%} of their spread off, and so are the file's. Check that "
        "calibrate saw inputs that were prepared like these, and measure the model's accuracy "
        "before you ship it. paddle_qat.summary(model, batches) shows where the error arises."
    )


@contextmanager
def _whole(model: nn.Layer) -> Iterator[None]:
    """Part of a larger model may use sites that are stored in another part, such as the input's."""
    own, before = set(sites_of(model)), Snapshot(model.sublayers(include_self=True))
    for layer in named_layers(model).values():
        if (ports := get_own(layer, "_ports")) is None:
            continue
        sources = [call.source for call in ports.calls if call.source_is_model_input]
        keeper = next((x for x in layer.sublayers(True) if isinstance(x, WeightedWrapper)), layer)
        for site in (*ports.sites(), *sources):
            if site not in own:
                own.add(site)
                keeper.add_sublayer(f"outer_{len(own)}", site)
    try:
        yield
    finally:
        before.restore()


class _Job(NamedTuple):
    model: nn.Layer
    arguments: list[Any]
    checks: list[samples.Check]
    companions: Companions
    by_statement: bool = False
    """Whether the trace finds sites by their places in the source."""
    trained: list[Any] | None = None
    """If export has left sites float, the outputs of the first check from before that."""


def _stage(job: _Job, target: Format, path: Path) -> ExportResult:
    if not target.needs_ascii_path or str(path.absolute()).isascii():
        return _write_all_forms(job, target, path)
    with ascii_folder() as folder:
        result = _write_all_forms(job, target, folder / "model")
        copies = [path.with_name(path.name + file.suffix) for file in result.files]
        result.files = [*map(shutil.copyfile, result.files, copies)]
    result.advice = result.advice and re.sub(r"\bmodel(?=\.pd)", lambda _: path.name, result.advice)
    return result


def _write_all_forms(job: _Job, target: Format, path: Path) -> ExportResult:
    result = _write_around_faults(job, target, path)
    if isinstance(target, PaddleFormat) and target.emitter.stores_kernels:
        _add_legacy_form(job, target, result, path)
    return result


def _write_around_faults(job: _Job, target: Format, path: Path) -> ExportResult:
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
                site.add_repair("left_float", [1])  # A buffer of its own, which goes afterwards.
                site.repair("left_float", 1)
    for fault in faults:
        reason = f"export left it float, since {fault.problem.partition(':')[0].rstrip('.')}"
        result.float_sites |= {str(site.info): reason for site in fault.sites}
    return result


def _write(job: _Job, target: Format, path: Path) -> ExportResult:
    model, companions = job.model, job.companions
    for order in call_orders(model):
        order.begin()
    try:
        with temporary_eval(model), by_statement() if job.by_statement else nullcontext():
            lowered = lower(model, target.emitter)
            with probing_choices(lowered.probes):
                captured = capture(model, job.arguments, companions.output_names)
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


def _may_miss_turns(model: nn.Layer, captured: Captured, lowered: Lowered) -> bool:
    """Whether control flow may make the trace differ from the eager pass that it has repeated."""
    layers = named_layers(model)
    for op in captured.program.global_block().ops:
        for inner in with_inner_ops([op])[1:]:
            ports = get_own(layers.get(captured.layer_of(inner), model), "_ports")
            if "pd_op.while" in (op.name(), inner.name()) or (ports and len(ports.calls) > 1):
                return True
    return has_sites_in_blocks(captured, lowered.probes)


def _write_and_check(
    job: _Job, target: Format, path: Path, lowered: Lowered, captured: Captured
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
    if integer and float_size <= _MOST_BYTES_TO_TIME:
        with suppress(RunnerError):  # Only the float graph is new to the runtime.
            speed = target.speed(captured, checks[0].feeds)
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


def _add_legacy_form(job: _Job, written: PaddleFormat, result: ExportResult, prefix: Path) -> None:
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
        remark = f"{prefix.name}.pdmodel, which would run on integers, was left out. {error}"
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
