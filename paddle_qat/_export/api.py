"""``export``: write a model, check the file, and say what was written."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from .._checks import check_model, check_not_translated
from .._files import publish, staging_folder
from .._paddle.snapshot import Snapshot, eager, temporary_eval
from .._planning.quantize import TRACE_WATCHES
from .._planning.scope import named_layers
from .._runtime.modes import notice_edits, sites_of
from .._runtime.ports import has_ports, ports_of
from ..wrappers._adapters import adapters_merged
from ..wrappers._weighted import WeightedWrapper
from . import samples
from .companions import Companions, companions_of, own_spec
from .destination import Destination
from .forecast import foreseeing_refusals
from .format_choice import choose_format
from .formats import Format
from .lowering import use_plain_batch_norm
from .rehearsal import check_stateless, rehearse
from .result import ExportResult
from .writing import Job, stage

_FAR_FROM_FLOAT = 0.25

TRACE_WATCHES.append(foreseeing_refusals)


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
        raise ValueError(
            "export was called inside paddle_qat.disabled(model). Call it after that block ends."
        )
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
        job = Job(model, arguments, checks, companions)
        results = [stage(job, target, staging / name) for name, target in targets.items()]
        destination = survey()  # Again, since the check may have taken minutes.
        destination.warn()
        for name, content in destination.configs.items():
            (staging / name).write_bytes(content)
            results[-1].files.append(staging / name)
        publish([file for result in results for file in result.files], folder, destination.stale)
    results[-1].files += map(Path, destination.kept)
    for result in results:
        result.files[:] = [folder / file.name for file in result.files]
    is_real = checks[0].origin != samples.RANDOM and samples.vary(checks[0].feeds)
    if is_real and results[-1].quantization_error > _FAR_FROM_FLOAT:
        remark = _far_from_float(results[-1])
        results[-1].advice = "\n".join(filter(None, (remark, results[-1].advice)))
        if inputs is not None:
            warnings.warn(remark, stacklevel=3)
    return results


def _far_from_float(result: ExportResult) -> str:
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
        if not has_ports(layer):
            continue
        ports = ports_of(layer)
        sources = [call.source for call in ports.calls if call.source_is_model_input]
        keeper = next((x for x in layer.sublayers(True) if isinstance(x, WeightedWrapper)), layer)
        for site in (*ports.sites(), *sources):
            if site is not None and site not in own:
                own.add(site)
                keeper.add_sublayer(f"outer_{len(own)}", site)
    try:
        yield
    finally:
        before.restore()
