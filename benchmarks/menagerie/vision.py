"""Convolutional networks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .checkpoints import resnet_weights
from .export import export
from .network import Network
from .pictures import pictures
from .quantize import quantize
from .specimen import SEEDED, Array, Specimen

# Trained residual branches are small beside their shortcuts. Seeded ones of equal size would make
# the network chaotic, so that it magnified rounding errors.
BRANCH_GAIN = 0.3

# Expansion, channels, blocks and first stride of each stage (Sandler et al. 2018).
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)

# The residual branch of a block: (network, input, name, width, stride) -> output.
Branch = Callable[[Network, str, str, int, int], str]


def resnet18() -> Specimen:
    return _trained_resnet("timm/resnet18.a1_in1k", _basic, (2, 2, 2, 2))


def resnet50() -> Specimen:
    return _trained_resnet("microsoft/resnet-50", _bottleneck, (3, 4, 6, 3))


def vit() -> Specimen:
    from transformers import ViTForImageClassification

    repo = "google/vit-base-patch16-224"
    module = ViTForImageClassification.from_pretrained(repo, attn_implementation="eager")
    tune, race = ({"pixel_values": image[None]} for image in pictures(2, 3, 224, 224))
    return Specimen(export(module, "logits", {}, tune, race), repo, tune, [race])


def detr() -> Specimen:
    """Its own backbone loads only with timm, so it gets the ResNet-50 that that started as."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetBackbone

    repo = "facebook/detr-resnet-50"
    backbone = ResNetBackbone.from_pretrained("microsoft/resnet-50", out_features=["stage4"])
    config = DetrConfig(backbone_config=backbone.config, num_labels=91)
    module = DetrForObjectDetection.from_pretrained(
        repo, config=config, attn_implementation="eager"
    )
    frozen = next(part for part in module.modules() if isinstance(part, ResNetBackbone))
    assert not frozen.load_state_dict(backbone.state_dict(), strict=False).missing_keys
    tune, race = ({"pixel_values": image[None]} for image in pictures(2, 3, 480, 640))
    return Specimen(export(module, "logits", {}, tune, race), repo, tune, [race])


def resnet50_int8() -> Specimen:
    original = resnet50()
    calibration = [{"image": image[None]} for image in pictures(18, 3, 224, 224)[2:]]
    return replace(original, model=quantize(original.model, calibration))


def resnext50() -> Specimen:
    """ResNeXt-50 32x4d (Xie et al. 2017)."""
    images = pictures(8, 3, 224, 224)
    net = Network("image", images[2:])
    _resnet(net, partial(_bottleneck, groups=32, widen=2), (3, 4, 6, 3))
    return _specimen(net, "logits", images)


def resnet50_3d() -> Specimen:
    """The 3-D ResNet-50 for Kinetics-400 (Hara et al. 2018)."""
    clips = pictures(6, 3, 16, 112, 112)
    net = Network("clip", clips[2:])
    _resnet(net, _bottleneck, (3, 4, 6, 3), stem_stride=(1, 2, 2), classes=400)
    return _specimen(net, "logits", clips)


def mobilenetv2() -> Specimen:
    images = pictures(8, 3, 224, 224)
    net = Network("image", images[2:])

    def relu6(x: str) -> str:
        return net.op("Clip", x, np.array(0.0), np.array(6.0))

    x = relu6(net.conv(net.input, "stem", 32, 3, stride=2))
    for expansion, channels, blocks, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden = net.shape(x)[1] * expansion
            residual = stride == 1 and net.shape(x)[1] == channels
            y = relu6(net.conv(x, "expand", hidden, 1)) if expansion > 1 else x
            y = relu6(net.conv(y, "depthwise", hidden, 3, stride, groups=hidden))
            y = net.conv(y, "project", channels, 1, gain=BRANCH_GAIN if residual else 1.0)
            x = net.op("Add", x, y) if residual else y
    x = relu6(net.conv(x, "head", 1280, 1))
    net.linear(net.op("GlobalAveragePool", x), "fc", 1000)
    return _specimen(net, "logits", images)


def dcgan() -> Specimen:
    """The generator of 64x64 pictures (Radford et al. 2016)."""
    noise = np.random.default_rng(1).standard_normal((34, 100, 1, 1), np.float32)
    net = Network("z", noise[2:])
    x = net.input
    for channels, stride, pad in ((512, 1, 0), (256, 2, 1), (128, 2, 1), (64, 2, 1)):
        x = net.op("Relu", net.batch_norm(net.conv_transpose(x, channels, 4, stride, pad)))
    net.op("Tanh", net.conv_transpose(x, 3, 4, 2, 1))
    return _specimen(net, "image", noise)


def mnist() -> Specimen:
    images = pictures(18, 1, 28, 28)
    net = Network("image", images[2:])
    x = net.max_pool(net.op("Relu", net.conv(net.input, "conv1", 8, 5)), 2, 2)
    x = net.max_pool(net.op("Relu", net.conv(x, "conv2", 16, 5)), 3, 3)
    net.linear(x, "fc", 10)
    return _specimen(net, "logits", images)


def _specimen(net: Network, output: str, batch: Array, weights: str = SEEDED) -> Specimen:
    """Take the samples from the first two rows of `batch`, which the network has not seen."""
    return Specimen(net.finish(output), weights, {net.input: batch[:1]}, [{net.input: batch[1:2]}])


def _trained_resnet(repo: str, branch: Branch, depths: tuple[int, ...]) -> Specimen:
    images = pictures(6, 3, 224, 224)
    trained = resnet_weights(repo)
    net = Network("image", images[2:], trained)
    _resnet(net, branch, depths)
    return _specimen(net, "logits", images, repo if trained else SEEDED)


def _resnet(
    net: Network,
    branch: Branch,
    depths: tuple[int, ...],
    stem_stride: int | tuple[int, ...] = 2,
    classes: int = 1000,
) -> None:
    x = net.op("Relu", net.conv(net.input, "conv1", 64, 7, stem_stride))
    x = net.max_pool(x, 3, 2, pad=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name = f"layer{stage + 1}.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            y = branch(net, x, name, 64 * 2**stage, stride)
            if net.shape(y) != net.shape(x):
                x = net.conv(x, f"{name}.downsample", net.shape(y)[1], 1, stride)
            x = net.op("Relu", net.op("Add", y, x))
    net.linear(net.op("GlobalAveragePool", x), "fc", classes)


def _basic(net: Network, x: str, name: str, width: int, stride: int) -> str:
    x = net.op("Relu", net.conv(x, f"{name}.conv1", width, 3, stride))
    return net.conv(x, f"{name}.conv2", width, 3, gain=BRANCH_GAIN)


def _bottleneck(
    net: Network, x: str, name: str, width: int, stride: int, groups: int = 1, widen: int = 1
) -> str:
    x = net.op("Relu", net.conv(x, f"{name}.conv1", width * widen, 1))
    x = net.op("Relu", net.conv(x, f"{name}.conv2", width * widen, 3, stride, groups))
    return net.conv(x, f"{name}.conv3", width * 4, 1, gain=BRANCH_GAIN)
