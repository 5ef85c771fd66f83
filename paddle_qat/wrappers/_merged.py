"""The one convolution that the parallel branches of a re-parameterised block amount to.

The branches run in float as they were written, so their BatchNorms see the batch. At their sum
this layer adds what quantizing the merged kernel changes. Evaluation checks that the sum still is
that kernel's result, and only then does export put the kernel in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from .._kernels import plain
from .._paddle.attributes import get_own, has_own, set_own
from .._paddle.compiling import entry_point, is_tracing, live
from .._paddle.hooks import add_hook
from .._paddle.interception import OpCall
from .._paddle.precision import exact
from .._paddle.structure import as_array, first_argument
from .._paddle.threads import PerThread, lock_of
from .._runtime.site import Site
from ._base import Wrapper
from ._proxies import FunctionalProxy


def is_the_same(actual: Tensor, expected: Tensor) -> bool:
    """But for the order of float sums."""
    is_exact = actual.dtype == paddle.float32 and actual.place.is_cpu_place()
    parts = (y.detach().astype("float32") for y in (actual - expected, expected))
    gap, size = (plain.finite_part(y).norm() for y in parts)
    return bool(gap <= size * (1e-4 if is_exact else 2e-2))


def add_rounding(
    layer: Wrapper, total: Tensor, x: Tensor, quantized: Callable[[], Tensor], is_checked: bool
) -> Tensor | None:
    """``total`` plus what quantizing changes in ``layer``, or ``None`` if that does not give it.

    In training, batch statistics and dropout make the two differ, which does no harm.
    """
    sites = (site for site in layer.children() if isinstance(site, Site))
    learns = any(not p.stop_gradient for site in sites for p in site.parameters())
    with paddle.set_grad_enabled(paddle.is_grad_enabled() and (learns or is_tracing())):
        merged = layer._float_forward({}, (x,), {})
        if not is_tracing() and (
            total.shape != merged.shape or (is_checked and not is_the_same(merged, total))
        ):
            return None
        change = quantized() - merged
    return total + change


class Branch(NamedTuple):
    conv: nn.Conv2D | None
    """``None`` for a BatchNorm on the input itself."""
    norm: nn.Layer | None
    gains: tuple[Any, ...]
    """Numbers or parameters that its result is multiplied by."""

    def factor_and_bias(self) -> tuple[Tensor, Tensor]:
        factor, bias, norm = plain.constant(1.0), plain.constant(0.0), self.norm
        if self.conv is not None and self.conv.bias is not None:
            bias = live(self.conv.bias).astype("float32")
        if norm is not None:
            mean, variance = (
                plain.detached(live(x)).astype("float32") for x in (norm._mean, norm._variance)
            )
            factor = (variance + norm._epsilon).rsqrt()
            factor = factor if norm.weight is None else factor * live(norm.weight).astype("float32")
            bias = (bias - mean) * factor
            bias = bias if norm.bias is None else bias + live(norm.bias).astype("float32")
        for gain in self.gains:
            gain = live(gain).astype("float32").flatten() if isinstance(gain, Tensor) else gain
            factor, bias = factor * gain, bias * gain
        return factor, bias

    def sees_the_batch(self) -> bool:
        norm = self.norm
        if hasattr(type(norm), "_is_frozen"):
            return norm._is_frozen() is not True  # type: ignore[union-attr]
        return norm is not None and norm.training and not norm._use_global_stats


class _Merging:
    _input: PerThread[Any] = PerThread(lambda _: None)
    _sum: PerThread[Any] = PerThread(lambda _: None)
    holds = True
    """Whether the sum was the merged kernel's result when that was last checked."""


class MergedConv2D(FunctionalProxy, nn.Conv2D):
    _reparam_conv: nn.Conv2D | None = None
    """The convolution that the model's own merge method has filled, and calls from then on."""
    _replaces_branches = False
    """Set by export."""

    def merge(self, branches: list[Branch]) -> MergedConv2D:
        shape = get_own(self, "_parameters").pop("weight").shape
        set_own(self, _branches=branches, _shape=shape, _pass=_Merging())
        return self

    def listen(self) -> None:
        lead = next(branch.conv for branch in self._branches if branch.conv is not None)
        add_hook(lead, self._note_input, pre=True, first=False)
        for conv in filter(None, (branch.conv for branch in self._branches)):
            set_own(conv, _is_merged=True)

    @entry_point
    def _note_input(self, layer: nn.Layer, args: Any, kwargs: Any = None) -> None:
        self._pass._input = first_argument(args, kwargs or {})

    @property
    @exact
    def weight(self) -> Tensor:
        if not has_own(self, "_branches"):  # It is being built.
            return get_own(self, "_parameters")["weight"]
        if self._reparam_conv is not None:
            return live(self._reparam_conv.weight)
        kernels = (
            self._kernel(b) * b.factor_and_bias()[0].reshape([-1, 1, 1, 1]) for b in self._branches
        )
        dtype = next(b.conv.weight.dtype for b in self._branches if b.conv is not None)
        return paddle.add_n(list(kernels)).astype(dtype)

    @weight.setter
    def weight(self, parameter: Tensor) -> None:
        """As for any proxy."""

    @property
    @exact
    def bias(self) -> Any:
        if not has_own(self, "_branches"):
            return None
        if self._reparam_conv is not None:
            return live(self._reparam_conv.bias)
        zeros = paddle.zeros([self._out_channels], "float32")
        dtype = next(b.conv.weight.dtype for b in self._branches if b.conv is not None)
        return sum((branch.factor_and_bias()[1] for branch in self._branches), zeros).astype(dtype)

    @bias.setter
    def bias(self, parameter: Tensor | None) -> None:
        """It is built without one."""

    def _kernel(self, branch: Branch) -> Tensor:
        outputs, inputs, *sizes = self._shape
        if branch.conv is None:
            kernel = (
                paddle.eye(inputs, dtype="float32").tile([outputs // inputs, 1]).unsqueeze([2, 3])
            )
        else:
            kernel = live(branch.conv.weight).astype("float32")
        rows, columns = ((size - own) // 2 for size, own in zip(sizes, kernel.shape[2:]))
        return functional.pad(kernel, [columns, columns, rows, rows]) if rows or columns else kernel

    def run(self, call: OpCall, operands: list[Any]) -> Tensor | None:
        x, self._pass._input = self._pass._input, None
        if x is None:
            self._pass.holds = False
            return None
        if self._replaces_branches:
            return self.on(x)
        if is_tracing() and not self._pass.holds:
            return None
        total = self._pass._sum = call.run(operands)
        y = self.on(x)
        return y if self._pass.holds or y is not total else None

    def on(self, x: Tensor) -> Tensor:
        """Call the layer, and merge the branches once for all that reads its weight."""
        with lock_of(self):
            weight, bias = self.weight, self.bias
            if self._pass._sum is not None and not is_tracing():  # The branches get the gradient.
                is_frozen, weight, bias = weight.stop_gradient, weight.detach(), bias.detach()
                weight.stop_gradient = is_frozen
            set_own(self, weight=weight, bias=bias)
            try:
                return self(x)
            finally:
                del vars(self)["weight"], vars(self)["bias"]
                self._pass._sum = None

    def with_the_branches(self, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """``x`` is what the branches read, and ``compute()`` the quantized convolution of it."""
        total = self._pass._sum
        if total is None:
            return compute()
        is_checked = not (
            self.training or any(branch.sees_the_batch() for branch in self._branches)
        )
        y = add_rounding(self, total, x, compute, is_checked)
        if (is_checked or y is None) and not is_tracing():
            self._pass.holds = y is not None
        return total if y is None else y

    def is_merged_into(self, conv: nn.Conv2D, parent: nn.Layer) -> bool:
        if self._reparam_conv is None and not is_tracing():
            present = set(parent.sublayers())
            are_gone = not any(branch.conv in present for branch in self._branches)
            merged, theirs = as_array(self.weight), as_array(conv.weight)
            if are_gone or np.allclose(theirs, merged, 0, 1e-2 * np.abs(merged).max()):
                set_own(self, _reparam_conv=conv)
        return self._reparam_conv is conv

    def could_merge_into(self, layer: nn.Layer) -> bool:
        if type(layer) is not nn.Conv2D or any(layer is branch.conv for branch in self._branches):
            return False
        settings = ("_stride", "_updated_padding", "_dilation", "_groups", "_padding_mode")
        is_alike = all(np.array_equal(getattr(layer, key), getattr(self, key)) for key in settings)
        return is_alike and layer.weight.shape == self._shape


class ReparamConv(Wrapper):
    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        parent, proxy = self._merged_from
        if proxy.is_merged_into(self, parent):
            return proxy.on(first_argument(args, kwargs))
        return self._float_forward({}, args, kwargs)


class ReparamWatch:
    """Finds the convolution that a block's own merge method makes, or has ready."""

    def __init__(self, parent: nn.Layer, proxy: MergedConv2D, in_use: list[nn.Layer]) -> None:
        self._parent, self._proxy, self._in_use = parent, proxy, in_use

    def __call__(self) -> None:
        for layer in self._parent._sub_layers.values():
            if self._proxy.could_merge_into(layer) and layer not in self._in_use:
                set_own(ReparamConv._wrap(layer), _merged_from=(self._parent, self._proxy))
