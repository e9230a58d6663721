"""Small models of the two usual kinds. Each function gives one, and its samples."""

import numpy as np

from tests.gpu.harness import gelu, weights
from tests.nets import Net, noise


def classifier():
    net = Net()
    x = net.Conv(
        net.input("image", noise(2, 3, 12, 12)), weights(8, 3, 3, 3), noise(8), pads=[1] * 4
    )
    x = net.MaxPool(net.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    x = net.Relu(net.Add(net.Conv(x, weights(8, 8, 1, 1), noise(8)), x))
    return net.model(net.Gemm(net.Flatten(net.GlobalAveragePool(x)), weights(8, 16))), [net.feeds]


def encoder():
    """One layer, for texts of any length."""
    net, tokens = Net(), np.arange(20).reshape(2, 10)
    ids, mask = (net.input(name, tokens, ["batch", "length"]) for name in ("ids", "mask"))
    positions = net.Slice(noise(16, 32), np.array([0]), net.Shape(ids, start=1))
    x = net.LayerNormalization(net.Add(net.Gather(noise(30, 32), ids), positions), noise(32))

    def dense(x, rows, columns, seed):
        return net.Add(net.MatMul(x, weights(rows, columns, seed=seed)), noise(columns, seed=seed))

    def heads(seed, order):
        return net.Transpose(
            net.Reshape(dense(x, 32, 32, seed), np.array([0, 0, 2, 16])), perm=order
        )

    scores = net.Mul(net.MatMul(heads(1, [0, 2, 1, 3]), heads(2, [0, 2, 3, 1])), 0.25)
    hidden = net.Where(net.Cast(net.Unsqueeze(mask, np.array([1, 2])), to=9), 0.0, -1e30)
    attended = net.MatMul(net.Softmax(net.Add(scores, hidden)), heads(3, [0, 2, 1, 3]))
    joined = net.Reshape(net.Transpose(attended, perm=[0, 2, 1, 3]), net.Shape(x))
    x = net.LayerNormalization(net.Add(dense(joined, 32, 32, 4), x), noise(32, seed=1))
    y = net.Add(dense(gelu(net, dense(x, 32, 64, 5)), 64, 32, 6), x)
    return net.model(y), [{"ids": own, "mask": own % 5} for own in (tokens[:1, :7], tokens)]
