"""Quanters and observers as users write them for ``paddle.quantization``."""

import paddle
from paddle import nn
from paddle.quantization import BaseObserver, BaseQuanter, quanter


def through(y, x):
    return x + (y - x).detach()


class Plain:
    bits = 8

    def zero_points(self):
        return None

    def quant_axis(self):
        return -1

    def bit_length(self):
        return self.bits

    def cal_thresholds(self):
        pass


@quanter("Step")
class StepLayer(Plain, BaseQuanter):
    """Like LSQ+: its scale is the step, and starts in the first calls, whatever the mode."""

    def __init__(self, layer, bits=8, shift=0.0):
        super().__init__()
        self.bits, self.shift, self.calls = bits, shift, 0
        self.step = self.create_parameter([1], default_initializer=nn.initializer.Constant(1))

    def forward(self, x):
        top = 2 ** (self.bits - 1)
        if self.calls < 2:
            self.step.set_value(x.detach().abs().max() / top)
            self.calls += 1
        steps = ((x - self.shift) / self.step).clip(-top, top - 1)
        return through(steps.round(), steps) * self.step + self.shift

    def scales(self):
        return self.step


@quanter("PerChannel")
class PerChannelLayer(Plain, BaseQuanter):
    """Its scale is the bound, from each tensor anew. It keeps the layer, and goes by its type."""

    def __init__(self, layer, bits=8):
        super().__init__()
        self.layer, self.bits, self.bound = layer, bits, None

    def forward(self, x):
        others = [dim for dim in range(x.ndim) if dim != self.quant_axis()]
        bound = x.detach().abs().max(others, keepdim=True)
        self.bound, step = bound.flatten(), bound / (2 ** (self.bits - 1) - 1)
        return through((x / step).round() * step, x)

    def quant_axis(self):
        return {nn.Conv2D: 0, nn.Linear: 1}[type(self.layer)]

    def scales(self):
        return self.bound


@quanter("Clipped")
class ClippedLayer(Plain, BaseQuanter):
    """Like PACT: a clip in front of another quanter, whose scales it gives."""

    def __init__(self, layer, inner, alpha=0.5):
        super().__init__()
        self.inner = inner._instance(layer)
        self.alpha = self.create_parameter([1], default_initializer=nn.initializer.Constant(alpha))

    def forward(self, x):
        return self.inner(paddle.minimum(paddle.maximum(x, -self.alpha), self.alpha))

    def scales(self):
        return self.inner.scales()


@quanter("PowerOfTwo")
class PowerOfTwoLayer(Plain, BaseQuanter):
    def __init__(self, layer):
        super().__init__()

    def forward(self, x):
        return through(x.sign() * 2 ** (x.abs() + 1e-9).log2().round(), x)

    def scales(self):
        return paddle.ones([1])


@quanter("Largest")
class LargestLayer(Plain, BaseObserver):
    """Like PaddleSlim's observers, it has no checkpoint, and keeps its first answer."""

    def __init__(self, layer, share=1.0, group_size=None):
        super().__init__()
        self.share, self.group_size, self.largest, self.answer = share, group_size, None, None

    def forward(self, x):
        sizes = x.detach().abs()
        if self.group_size:
            largest = sizes.reshape([-1, self.group_size, x.shape[1]]).max(1)
        else:
            largest = sizes.max()
        self.largest = largest if self.largest is None else paddle.maximum(largest, self.largest)
        return x

    def scales(self):
        if self.answer is None:
            self.answer = self.largest * self.share
        return self.answer

    def zero_points(self):
        return paddle.zeros_like(self.scales())


@quanter("Asymmetric")
class AsymmetricLayer(Plain, BaseObserver):
    """Its scale is the step, and its zero point counts from ``first``."""

    def __init__(self, layer, first=-128):
        super().__init__()
        self.first, self.low, self.high = first, 0.0, 0.0

    def forward(self, x):
        self.low, self.high = min(self.low, x.min().item()), max(self.high, x.max().item())
        return x

    def scales(self):
        return (self.high - self.low) / 255

    def zero_points(self):
        return self.first - round(self.low / self.scales())
