"""The smallest model of each family in ``paddle.vision.models``, with a small valid input."""

from functools import partial

from paddle import nn
from paddle.vision import models


def _narrow_vgg():
    # The stock classifier has 120 million weights; this keeps its layers and drops its width.
    features = models.vgg.make_layers([8, "M", 16, "M", 16, 16, "M"], batch_norm=True)
    model = models.VGG(features, num_classes=0)
    model.num_classes = 10
    model.classifier = nn.Sequential(
        nn.Linear(16 * 7 * 7, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 10)
    )
    return model


def _shallow_resnext():
    """The later blocks of a stage repeat its second."""
    model = models.resnext50_32x4d(num_classes=10)
    for name in ("layer1", "layer2", "layer3", "layer4"):
        setattr(model, name, getattr(model, name)[: 1 if name == "layer4" else 2])
    return model


def _shallow_inception():
    """One block of each of the five kinds, and those between that the channels need."""
    model = models.inception_v3(num_classes=10)
    model.inception_block_list = nn.LayerList(
        block
        for index, block in enumerate(model.inception_block_list)
        if index not in (2, 5, 6, 7, 10)
    )
    return model


# name: (factory without arguments, (channels, height, width)). Every model has ten classes.
FAMILIES = {
    "alexnet": (partial(models.alexnet, num_classes=10), (3, 224, 224)),
    "densenet": (partial(models.densenet121, num_classes=10), (3, 32, 32)),
    # Returns three outputs; its auxiliary heads fix the input size.
    "googlenet": (partial(models.googlenet, num_classes=10), (3, 224, 224)),
    "inception_v3": (_shallow_inception, (3, 75, 75)),
    "lenet": (models.LeNet, (1, 28, 28)),
    "mobilenet_v1": (partial(models.mobilenet_v1, scale=0.25, num_classes=10), (3, 32, 32)),
    "mobilenet_v2": (partial(models.mobilenet_v2, scale=0.25, num_classes=10), (3, 32, 32)),
    "mobilenet_v3": (partial(models.mobilenet_v3_small, scale=0.5, num_classes=10), (3, 32, 32)),
    "resnet": (partial(models.resnet18, num_classes=10), (3, 32, 32)),
    "resnext": (_shallow_resnext, (3, 32, 32)),
    "shufflenet_v2": (partial(models.shufflenet_v2_x0_25, num_classes=10), (3, 32, 32)),
    "squeezenet": (partial(models.squeezenet1_1, num_classes=10), (3, 64, 64)),
    "vgg": (_narrow_vgg, (3, 32, 32)),
}
