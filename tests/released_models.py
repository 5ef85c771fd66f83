"""The model of the stored pickles. Those know each op by its place, so ``forward`` must stay."""

import paddle
from paddle import nn
from paddle.nn import functional as F


class EveryPlacement(nn.Layer):
    """Folds, scales and shifts, gates, merged branches, a shared layer, and a product by hand."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2D(2, 4, 3, padding=1), nn.BatchNorm2D(4)
        self.wide, self.point = nn.Conv2D(4, 4, 3, padding=1), nn.Conv2D(4, 4, 1)
        self.shared, self.excite = nn.Conv2D(4, 4, 3, padding=1, groups=2), nn.Conv2D(4, 4, 1)
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 4)
        self.classes = self.create_parameter([4, 3])

    def forward(self, x):
        x = F.relu(self.norm(self.stem(x * 0.5)))
        x = F.hardswish(self.wide(x) + 0.5 * self.point(x)) * 0.8 + 0.1
        y = F.relu(self.shared(x))
        y = F.relu(self.shared(y) + y)
        y = y * F.sigmoid(self.excite(F.adaptive_avg_pool2d(y, 1)))
        y = F.relu(self.first(paddle.mean(y, [2, 3])))
        return self.second(y) @ self.classes


def narrow_network():
    """Of 3 input channels. ONNX Runtime is faster on all of it in float."""
    depthwise = nn.Conv2D(8, 8, 5, padding=2, groups=8)
    return nn.Sequential(
        nn.Conv2D(3, 8, 3), nn.Hardswish(), depthwise, nn.Hardswish(), nn.Conv2D(8, 8, 1)
    ).eval()


def sequence_network():
    """Of 4 channels and 9 steps."""
    convolutions = nn.Conv1D(4, 8, 3), nn.ReLU(), nn.Conv1D(8, 8, 3)
    return nn.Sequential(*convolutions, nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3)).eval()
