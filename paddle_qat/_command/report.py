"""What the command found, as a few lines and as data."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._judging.verdict import Verdict
from .._pictures.examples import ArrayExample
from .other_runtime import CLEARLY_FASTER
from .route import Attempt, Route

_USES = {
    "onnxruntime": "onnxruntime.InferenceSession({file!r})",
    "openvino": "openvino.compile_model({file!r})",
    "tensorrt": "trtexec --onnx={file!r} --stronglyTyped",
    "paddle": "paddle.inference.Config({file!r}, {parameters!r}), with enable_onednn_int8()",
}
_WIDE_MARGIN = 0.03


@dataclass
class Report:
    route: Route
    best: Attempt
    verdict: Verdict
    """On the held-out examples."""
    out: Path
    openvino_speed: float | None = None
    """Of the model quantized for OpenVINO, over this file's."""

    @property
    def file(self) -> Path:
        return self.out / self.best.result.files[0].name

    @property
    def is_met(self) -> bool:
        return self.route.reporting.is_met_by(self.verdict)

    @property
    def size(self) -> float:
        interface = self.route.model.interface
        total = sum(Path(file).stat().st_size for file in interface.source_files)
        return self.best.result.size / (total - sum(map(len, interface.configs.values())))

    @property
    def noun(self) -> str:
        return "inputs" if isinstance(self.verdict.cases[0].example, ArrayExample) else "pictures"

    def facts(self) -> dict[str, Any]:
        route, result, reference = self.route, self.best.result, self.route.reporting
        return {
            "agreement": self.verdict.agreement,
            "floor": reference.floor.agreement,
            "speed": result.speed,
            "openvino_speed": self.openvino_speed,
            "size": self.size,
            "met": self.is_met,
            "margin": self.verdict.margin,
            "task": reference.judge.task,
            "details": self.verdict.details,
            "floor_details": reference.floor.details,
            "floor_input": reference.change,
            "file": self.file.name,
            "target": route.settings.target,
            "weight_bits": route.settings.weight_bits,
            "activation_bits": route.settings.activation_bits,
            "processor": result.processor,
            "method": self.best.method,
            "left_float": list(self.best.float_layers),
            "float_layers": result.float_layers,
            "warnings": self.best.warnings,
            "choosing_floor": route.choosing and route.choosing.floor.agreement,
            "attempts": [
                {"method": x.method, "agreement": x.verdict.agreement, "speed": x.result.speed}
                for x in route.attempts
                if x.verdict is not None
            ],
            "examples": {
                part: [str(example) for example in examples]
                for part, examples in route.split._asdict().items()
            },
        }

    def headline(self) -> str:
        gap = 100 * (self.route.reporting.floor.agreement - self.verdict.agreement)
        if self.is_met:
            return f"The file is {'within a point of' if gap > 0 else 'no lower than'} the floor."
        return (
            f"The file falls SHORT: it is {gap:.1f} points below the floor. {self._way_on()} "
            "Look at the report before you ship it."
        )

    def _way_on(self) -> str:
        route, settings = self.route, self.route.settings
        if route.choosing is None or self.best.verdict is None:
            return "Without --quick, it would be fine-tuned."
        if route.choosing.is_met_by(self.best.verdict):
            return (
                f"It was close enough on the {len(route.choosing.examples)} {self.noun} that it "
                f"was chosen on. Give more {self.noun}, or pass --finetune."
            )
        bits = ", or more bits" * (min(settings.weight_bits, settings.activation_bits) < 8)
        return (
            f"It is the best of {len(route.attempts)} tries. Give more {self.noun}{bits}, or train "
            "the model with labels."
        )

    def rows(self) -> dict[str, str]:
        reference, result, verdict = self.route.reporting, self.best.result, self.verdict
        count, margin = len(reference.examples), f"give or take {100 * verdict.margin:.1f} points"
        if verdict.margin > _WIDE_MARGIN:
            margin += f", which is rough: four times as many {self.noun} would halve that"
        layers = len(result.integer_layers), len(result.integer_layers) + len(result.float_layers)
        parameters = str(self.file.with_suffix(".pdiparams"))
        use = _USES[self.route.settings.target].format(file=str(self.file), parameters=parameters)
        return {
            "Agreement": f"{_figure(verdict)} for {reference.judge.measure}",
            "Judged on": f"{count} held-out {self.noun}, {margin}",
            "Floor": f"{_figure(reference.floor)} for float, with the input {reference.change}",
            "Speed": self._speed(),
            "Size": f"{self.size:.2f} of float, {result.size / 1e6:.1f} MB",
            "Method": f"{self.best.method}; {layers[0]} of {layers[1]} layers run on integers",
            "Use": use,
        }

    def _speed(self) -> str:
        result = self.best.result
        if result.speed is None:
            return "not measured"
        verdict = "" if result.speed > 1 else ", which is no faster"
        return f"{result.speed:.2f} times float{verdict}, on one thread of {result.processor}"

    def notes(self) -> list[str]:
        notes = [*self.best.warnings, *(self.best.result.advice or "").splitlines()]
        if (self.openvino_speed or 0) >= CLEARLY_FASTER:
            notes.append(
                f"On this machine, OpenVINO runs the model {self.openvino_speed:.1f} times as fast "
                "as ONNX Runtime runs this file. For its file, pass --target openvino."
            )
        return list(dict.fromkeys(notes))

    def __str__(self) -> str:
        rows = self.rows() | {"Report": str(self.out / "report.html")}
        lines = [f"Wrote {self.file}", *(f"  {key:11}{text}" for key, text in rows.items())]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes()), self.headline()])


def _figure(verdict: Verdict) -> str:
    details = [
        f"error {value:.1f} dB" if key == "error_db" else f"{key.replace('_', ' ')} {value:.1%}"
        for key, value in verdict.details.items()
    ]
    return f"{verdict.agreement:.1%}" + f" ({', '.join(details)})" * bool(details)
