"""Small models from a seed, which do more than one trace in eval mode shows."""

import random

import numpy as np
import paddle
from helpers import batch_norm
from paddle import nn
from paddle.nn import functional as F

WIDTH = 8

ACTIVATIONS = [
    *(F.relu, F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.sigmoid, F.silu, F.gelu, F.mish),
    *(F.leaky_relu, F.hardtanh, paddle.tanh, paddle.abs),
]


def convolution(pick, channels=WIDTH, **options):
    size = pick([1, 3])
    return nn.Conv2D(channels, WIDTH, size, padding=size // 2, **options)


class Block(nn.Layer):
    """It keeps the number of channels. ``extras`` collects what only training returns."""

    is_edited = False

    def __init__(self, pick):
        super().__init__()
        self.conv, self.act = convolution(pick), pick(ACTIVATIONS)
        self.build(pick)

    def build(self, pick):
        pass


class Convolution(Block):
    def build(self, pick):
        groups, bias = pick([1, 1, 2, WIDTH]), pick([None, False])
        self.conv = convolution(pick, groups=groups, bias_attr=bias, stride=pick([1, 1, 2]))
        self.norm = batch_norm(WIDTH) if pick([True, False]) else nn.Identity()

    def forward(self, x, ids, extras):
        return self.act(self.norm(self.conv(x)))


class Activation(Block):
    def forward(self, x, ids, extras):
        return self.act(x)


class Scalars(Block):
    def build(self, pick):
        self.function = pick(
            [
                *(lambda x: 1.0 - x, lambda x: x * 0.5, lambda x: x * -2 + 0.3, lambda x: x / 3),
                lambda x: x + 0.7,
                lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
            ]
        )

    def forward(self, x, ids, extras):
        return self.function(x)


class ChannelScales(Block):
    def build(self, pick):
        self.gain, self.shift = (
            self.create_parameter([WIDTH, 1, 1], default_initializer=nn.initializer.Uniform(*ends))
            for ends in ((0.5, 2), (-0.5, 0.5))
        )
        self.is_behind = pick([True, False])

    def forward(self, x, ids, extras):
        if self.is_behind:
            return self.conv(x) * self.gain + self.shift
        return self.conv(x * self.gain + self.shift)


class Pooling(Block):
    def build(self, pick):
        size, stride, padding = pick([(2, 2, 0), (3, 1, 1), (3, 2, 1)])
        options = {"ceil_mode": pick([True, False])}
        if pick([True, True, False]):
            self.pool = nn.AvgPool2D(
                size, stride, padding, exclusive=pick([True, False]), **options
            )
        else:
            self.pool = nn.MaxPool2D(size, stride, padding, **options)

    def forward(self, x, ids, extras):
        return self.pool(x)


class Upsampling(Block):
    def build(self, pick):
        self.up = pick(
            [
                nn.Upsample(scale_factor=2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.Conv2DTranspose(WIDTH, WIDTH, 2, 2),
            ]
        )

    def forward(self, x, ids, extras):
        return self.up(x)


class Residual(Block):
    def forward(self, x, ids, extras):
        return self.act(x + self.conv(x))


class Gate(Block):
    def build(self, pick):
        self.conv, self.act = nn.Conv2D(WIDTH, WIDTH, 1), pick([F.sigmoid, F.hardsigmoid])

    def forward(self, x, ids, extras):
        return x * self.act(self.conv(F.adaptive_avg_pool2d(x, 1)))


class Concat(Block):
    def build(self, pick):
        self.join = convolution(pick, WIDTH + WIDTH // 2)

    def forward(self, x, ids, extras):
        return self.join(paddle.concat([x.chunk(2, 1)[0], self.act(self.conv(x))], 1))


class Shuffle(Block):
    def forward(self, x, ids, extras):
        height, width = x.shape[2:]
        x = x.reshape([0, 2, WIDTH // 2, height, width]).transpose([0, 2, 1, 3, 4])
        return self.conv(x.reshape([0, WIDTH, height, width]))


class ChannelsLast(Block):
    def build(self, pick):
        self.conv = convolution(pick, data_format="NHWC")
        self.norm = batch_norm(WIDTH, data_format="NHWC")
        self.pool = pick([nn.MaxPool2D, nn.AvgPool2D])(3, 1, 1, data_format="NHWC")

    def forward(self, x, ids, extras):
        y = self.pool(self.act(self.norm(self.conv(x.transpose([0, 2, 3, 1])))))
        return y.transpose([0, 3, 1, 2])


class Attention(Block):
    def build(self, pick):
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, ids, extras):
        height, width = x.shape[2:]
        tokens = self.norm(x.flatten(2).transpose([0, 2, 1]))
        q, k, v = (
            self.qkv(tokens).reshape([0, 0, 3, 2, WIDTH // 2]).transpose([2, 0, 3, 1, 4]).unbind()
        )
        y = F.softmax(paddle.matmul(q * 0.5, k, transpose_y=True)) @ v
        return x + y.transpose([0, 1, 3, 2]).reshape([0, WIDTH, height, width])


class FromIds(Block):
    def build(self, pick):
        self.is_behind = pick([True, False])

    def forward(self, x, ids, extras):
        length = (ids > 0).astype("float32").sum(1).clip(min=1).reshape([-1, 1, 1, 1])
        return self.conv(x) / length if self.is_behind else self.conv(x / length)


class Branches(Block):
    def build(self, pick):
        self.other, self.norm, self.edit = convolution(pick), batch_norm(WIDTH), pick([0.1, -1.0])

    def forward(self, x, ids, extras):
        scale = self.edit if self.is_edited else 0.5
        return self.act(self.norm(self.conv(x)) + scale * self.other(x))


class TrainingOnlyReader(Block):
    def build(self, pick):
        self.next, self.head = convolution(pick), convolution(pick)

    def forward(self, x, ids, extras):
        logits = self.conv(x) * 8
        features = self.act(logits)
        if self.training:
            extras += [logits, self.head(features)]
        return self.next(features)


class OptionalActivation(Block):
    def build(self, pick):
        self.next = convolution(pick)

    def forward(self, x, ids, extras):
        x = self.conv(x) * 4
        return self.next(x if self.is_edited else self.act(x))


class SharedTower(Block):
    def embed(self, x):
        return self.act(self.conv(x))

    def forward(self, x, ids, extras):
        if self.is_edited:
            large, small = self.embed(x * 6), self.embed(x)
            return small + large
        return self.embed(x) + self.embed(x * 6)


class Loop(Block):
    def build(self, pick):
        self.edit = pick([1, 3])

    def forward(self, x, ids, extras):
        for _ in range(self.edit if self.is_edited else 2):
            x = x + self.act(self.conv(x))
        return x


class Adapted(nn.Layer):
    def __init__(self, bend):
        super().__init__()
        self.base, self.bend = nn.Linear(WIDTH, WIDTH), bend
        self.down, self.up = (self.create_parameter(shape) for shape in ([WIDTH, 2], [2, WIDTH]))

    def forward(self, x):
        return self.bend(self.base(x) + x @ self.down @ self.up)


class BendsLargeValues(Block):
    """On values of N(0, 1) it is a Linear with adapters."""

    def build(self, pick):
        bends = (
            lambda y: y.clip(-12, 12),
            lambda y: paddle.where(y > 12, y * 0.5 + 6, y),
            lambda y: y,
        )
        self.adapted = Adapted(pick(bends))

    def forward(self, x, ids, extras):
        return self.adapted(x.transpose([0, 2, 3, 1]) * 20).transpose([0, 3, 1, 2]) / 20


class EvenSizes(Block):
    def build(self, pick):
        self.down, self.up = nn.Conv2D(WIDTH, WIDTH, 2, 2), nn.Conv2DTranspose(WIDTH, WIDTH, 2, 2)

    def forward(self, x, ids, extras):
        return self.conv(x + self.up(self.act(self.down(x))))


class LoopOnATensor(Loop):
    def forward(self, x, ids, extras):
        count = (ids[0, : self.edit if self.is_edited else 2] >= 0).astype("int64").sum()
        turn = paddle.zeros([], "int64")
        while turn < count:
            x, turn = x + self.act(self.conv(x)), turn + 1
        return x


class Experts(Block):
    def build(self, pick):
        self.experts = nn.LayerList(convolution(pick) for _ in range(3))

    def forward(self, x, ids, extras):
        total = x
        for index, expert in enumerate(self.experts):
            if (ids[0] == index).any():
                total = total + self.act(expert(x))
        return self.conv(total)


WITH_CONTROL_FLOW = [LoopOnATensor, Experts]
BLOCKS = [
    *(Convolution, Convolution, Convolution, Activation, Activation, Scalars, Scalars, Pooling),
    *(Pooling, ChannelScales, Upsampling, Residual, Gate, Concat, Shuffle, ChannelsLast, Attention),
    *(FromIds, Branches, TrainingOnlyReader, OptionalActivation, SharedTower, Loop),
    *(BendsLargeValues, EvenSizes),
]


class RandomModel(nn.Layer):
    def __init__(self, seed, may_branch=True):
        super().__init__()
        paddle.seed(seed)
        np.random.seed(seed)
        pick = random.Random(seed).choice
        self.stem = convolution(pick, 3)
        choices = BLOCKS + WITH_CONTROL_FLOW * may_branch
        kinds = [pick(choices) for _ in range(pick([2, 3, 4]))]
        kinds.sort(key=lambda kind: kind is not EvenSizes)  # Others may leave odd sizes.
        if kinds.count(Upsampling) > 1:  # Or attention's scores would take gigabytes in float too.
            kinds.sort(key=lambda kind: kind is Upsampling)
        self.blocks = nn.LayerList(kind(pick) for kind in kinds)
        self.head = pick([convolution(pick), nn.Linear(WIDTH, 24), nn.Identity()])
        self.needs_even_sizes, self.returns_a_dict = EvenSizes in kinds, pick([True, False, False])

    def edit(self):
        for block in self.blocks:
            block.is_edited = True

    def features(self, x, ids, extras):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, ids, extras)
        return x

    def forward(self, x, ids):
        extras = []
        x = self.features(x, ids, extras)
        y = self.head(x.mean([2, 3]) if isinstance(self.head, nn.Linear) else x)
        if self.training:
            return [y, *extras]
        return {"scores": y, "boxes": 1 - 2 * y} if self.returns_a_dict else y


def random_inputs(batch=4, height=12, width=12):
    ids = paddle.randint(0, 3, [batch, 5])
    return paddle.randn([batch, 3, height, width]), ids
