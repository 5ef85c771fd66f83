"""What ``export`` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from .._checks import first_few
from .._planning.plan import FLOAT_IS_FASTER
from .processor import processor_kind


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
    inputs of the check. ``None`` for a file that was not made for integer kernels, of a model over
    256 MB, or for a runtime that is not here."""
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
        if not self.integer_layers:
            lines.append("Integers would be slower in every layer, so the file gains only size.")
        elif self.speed < 1:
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
            lines.append(f"float kernels: {first_few(self.float_layers, most=12)}")
        faults = {site: why for site, why in self.float_sites.items() if why != FLOAT_IS_FASTER}
        if count := len(self.float_sites) - len(faults):
            lines.append(f"{count} of the sites stay float: {FLOAT_IS_FASTER}")
        if self.conversions:
            causes = first_few(f"{op} ({count})" for op, count in self.conversions.items())
            total = sum(self.conversions.values())
            lines.append(f"conversions between integers and float: {total}, for {causes}")
        lines += self._speed_lines()
        lines += [f"equalised: {first_few(self.equalised_sites)}"] if self.equalised_sites else []
        lines += [f"it needs {self.oldest_runtime} or later"] if self.oldest_runtime else []
        lines += [self.advice] if self.advice else []
        lines += [f"not integer: {site}: {why}" for site, why in faults.items()][:5]
        if len(faults) > 5:
            lines.append(f"and {len(faults) - 5} more in float_sites")
        return "\n".join(lines)
