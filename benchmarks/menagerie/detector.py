"""A seeded detector with the layers of YOLOv8-nano: many small ones, split, joined and resized."""

import numpy as np

from .network import Network
from .pictures import pictures
from .specimen import SEEDED, Specimen
from .vision import BRANCH_GAIN

SIDE, CLASSES, BOX_BINS = 640, 80, 64


def yolo() -> Specimen:
    images = pictures(4, 3, SIDE, SIDE)
    net = Network("image", images[2:])

    def conv(x: str, channels: int, kernel: int, stride: int = 1, gain: float = 1.0) -> str:
        y = net.conv(x, "", channels, kernel, stride, gain=gain)
        return net.op("Mul", y, net.op("Sigmoid", y))

    def stage(x: str, channels: int, blocks: int = 1, *, shortcut: bool = False) -> str:
        parts = net.halves(conv(x, channels, 1))
        for _ in range(blocks):
            y = conv(conv(parts[-1], channels // 2, 3), channels // 2, 3, gain=BRANCH_GAIN)
            parts.append(net.op("Add", parts[-1], y) if shortcut else y)
        return conv(join(*parts), channels, 1)

    def join(*parts: str) -> str:
        return net.op("Concat", *parts, axis=1)

    def doubled(x: str) -> str:
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return net.op("Resize", x, np.zeros(0), np.array([1.0, 1, 2, 2]), **nearest)

    def head(x: str) -> str:
        boxes, classes = (
            net.conv(conv(conv(x, channels, 3), channels, 3), "", channels, 1)
            for channels in (BOX_BINS, CLASSES)
        )
        return net.op("Reshape", join(boxes, classes), np.array([0, BOX_BINS + CLASSES, -1]))

    levels = [conv(net.input, 16, 3, 2)]
    for channels, blocks in ((32, 1), (64, 2), (128, 2), (256, 1)):
        levels.append(stage(conv(levels[-1], channels, 3, 2), channels, blocks, shortcut=True))
    pooled = [conv(levels[-1], 128, 1)]
    for _ in range(3):
        pooled.append(net.max_pool(pooled[-1], 5, 1, 2))
    top = conv(join(*pooled), 256, 1)
    middle = stage(join(doubled(top), levels[3]), 128)
    fine = stage(join(doubled(middle), levels[2]), 64)
    middle = stage(join(conv(fine, 64, 3, 2), middle), 128)
    top = stage(join(conv(middle, 128, 3, 2), top), 256)
    net.op("Sigmoid", net.op("Concat", *map(head, (fine, middle, top)), axis=2))
    tune, race = ({net.input: image[None]} for image in images[:2])
    return Specimen(net.finish("detections"), SEEDED, tune, [race])
