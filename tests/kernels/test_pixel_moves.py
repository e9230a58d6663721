"""Pads and pixel shuffles. They only move numbers, so they must be exact."""

import pytest

from collage.kernels.matching import pools
from collage.plan.machine import ISAS, this_isa
from tests.kernels.harness import assert_agrees, kernel, refusal, runnable_isas
from tests.nets import Net, noise, on_host

LANES = this_isa().lanes
SIZES = [(1, 5, 7), (2, 4, 16), (3, 41, 67)]


def agree(net, result, inputs, **options):
    model = net.model(net.Neg(net.Mul(result, noise(*options.pop("factors")))))
    with kernel(model, net.feeds, "chain", **options) as run:
        assert_agrees(run, [({"x": x}, on_host(model, {"x": x})[0]) for x in inputs], 0)


def image(net, channels):
    return net.input("x", noise(1, channels, 5, 7), [None, channels, None, None])


@pytest.mark.parametrize("isa", runnable_isas())
@pytest.mark.parametrize(("side", "mode"), [(2, "CRD"), (3, "CRD"), (4, "DCR")])
@pytest.mark.parametrize("blocked", [0, 1])
def test_a_pixel_shuffle(blocked, side, mode, isa):
    net, channels = Net(), 2 * ISAS[isa].lanes if blocked else 3
    y = net.DepthToSpace(image(net, channels * side**2), blocksize=side, mode=mode)
    inputs = [noise(n, channels * side**2, *size) for n, *size in [*SIZES, (1, 1, 1)]]
    agree(net, y, inputs, factors=(channels, 1, 1), isa=isa, blocked=blocked)


@pytest.fixture
def behind_a_convolution(monkeypatch):
    monkeypatch.setattr(pools, "follows_convolution", lambda graph, node: True)


@pytest.mark.usefixtures("behind_a_convolution")
@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_a_pad_with_the_images_own_pixels(mode):
    net, channels = Net(), 3 * LANES // 2
    y = net.Pad(image(net, channels), [0, 0, 3, 0, 0, 0, 1, 6], mode=mode)
    inputs = [noise(n, channels, *size) for n, *size in SIZES]
    agree(net, y, inputs, factors=(channels, 1, 1))


@pytest.mark.usefixtures("behind_a_convolution")
def test_a_mirror_that_is_wider_than_the_image_is_declined():
    net = Net()
    model = net.model(net.Pad(image(net, LANES), [0, 0, 0, 3, 0, 0, 0, 0], mode="reflect"))
    with kernel(model, net.feeds, "chain") as run, pytest.raises(Exception, match="declined"):
        run({"x": noise(1, LANES, 5, 3)})


@pytest.mark.usefixtures("behind_a_convolution")
@pytest.mark.parametrize("pads", [[0, 1, 0, 0, 0, LANES - 1, 0, 0], [0, 0, -1, 1, 0, 0, 1, 1]])
def test_a_pad_of_channels_or_a_crop_is_refused(pads, tmp_path):
    net = Net()
    model = net.model(net.Pad(image(net, LANES), pads, mode="edge"))
    assert refusal(model, net.feeds, "chain", tmp_path) == "it does not just add pixels"
