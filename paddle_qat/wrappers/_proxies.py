"""Stock layers that stand in for ``F.conv2d``, ``F.linear`` or ``@`` on a layer's parameter.

So such a product is quantized, folded, reported and exported like any other. The parameter stays
its owner's alone, and keeps its key.
"""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from .._paddle.attributes import get_own, has_own, set_own
from .._paddle.compiling import is_tracing
from .._paddle.interception import OpCall


class FunctionalProxy:
    _owner: nn.Layer
    _key: str
    _spelled: Any

    def borrow(self, owner: nn.Layer, key: str, call: OpCall) -> Any:
        del get_own(self, "_parameters")["weight"]
        set_own(self, _owner=owner, _key=key, _spelled=_spelling(call))
        return self

    @property
    def weight(self) -> Tensor:
        if not has_own(self, "_owner"):  # It is being built.
            return get_own(self, "_parameters")["weight"]
        return getattr(self._owner, self._key)

    @weight.setter
    def weight(self, parameter: Tensor) -> None:
        """``Layer`` goes on to register the one that it builds, which ``borrow`` takes out."""

    def run(self, call: OpCall, operands: list[Any]) -> Tensor | None:
        """The op's result, or ``None`` if it is no longer the op that this layer stands for."""
        is_same = operands[1] is self.weight or is_tracing()
        return self(operands[0]) if is_same and _spelling(call) == self._spelled else None  # type: ignore[operator]


class FunctionalConv2D(FunctionalProxy, nn.Conv2D):
    pass


class FunctionalLinear(FunctionalProxy, nn.Linear):
    pass


def _spelling(call: OpCall) -> Any:
    """The op's attributes, the same whichever function was called."""
    if call.op == "matmul":
        flags = (*call.attributes, call.options.get("transpose_x"), call.options.get("transpose_y"))
        return any(flag is True or flag == 1 for flag in flags)
    stride, padding, algorithm, dilation, groups, layout = call.attributes
    if call.function == "depthwise_conv2d":
        dilation, groups = groups, dilation
    padding = list(padding) if algorithm == "EXPLICIT" else algorithm
    return list(stride), padding, list(dilation), groups, layout


def proxy_for(call: OpCall, owner: nn.Layer, key: str) -> nn.Layer | None:
    shape, zeros = call.operands[1].shape, nn.initializer.Constant(0.0)
    if call.op == "matmul":
        if len(shape) != 2 or _spelling(call):
            return None
        return FunctionalLinear(*shape, zeros, False).borrow(owner, key, call)
    stride, padding, dilation, groups, layout = _spelling(call)
    proxy = FunctionalConv2D(
        shape[1] * groups,
        shape[0],
        list(shape[2:]),
        stride,
        padding,
        dilation,
        groups,
        weight_attr=zeros,
        bias_attr=False,
        data_format=layout,
    )
    return proxy.borrow(owner, key, call)
