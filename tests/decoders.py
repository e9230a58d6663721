"""Attention over a cache, in the forms that optimum and onnxruntime-genai export."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from tests.nets import Net, noise

POSITIONS = 400


@dataclass(frozen=True)
class Layer:
    heads: int = 4
    groups: int = 2
    size: int = 32
    rotary: bool = True
    zeroes_nan: bool = True

    def cache(self, batch, rows):
        shape = batch, self.groups, rows, self.size
        return {"past_keys": noise(*shape, seed=4), "past_values": noise(*shape, seed=5)}

    def projections(self, batch, new):
        widths = {"q": self.heads, "k": self.groups, "v": self.groups}
        return {n: noise(batch, new, w * self.size, seed=ord(n)) for n, w in widths.items()}

    def feeds(self, batch, past, new, padding=0, spare=0):
        """The first sequence is padded on the left. The mask has `spare` columns too many."""
        mask = np.tril(np.ones((batch, 1, new, past + new + spare), bool), past)
        mask[0, ..., :padding] = False
        angles = noise(batch, 1, new, self.size)
        rotary = {"cos": np.cos(angles), "sin": np.sin(angles)} if self.rotary else {}
        return {**self.projections(batch, new), **self.cache(batch, past), "mask": mask, **rotary}

    def model(self):
        net = Net(opset=18)
        for name, x in self.feeds(1, 1, 1).items():
            is_cache = name.startswith("past")
            dims = [None, self.groups, None, self.size] if is_cache else [None] * (x.ndim - 1)
            net.input(
                name, x, dims if is_cache else [*dims, None if name == "mask" else x.shape[-1]]
            )
        return net.model(*self.attend(net, "q", "k", "v", "past_keys", "past_values", "mask"))

    def attend(self, net, q, k, v, past_keys, past_values, mask, cos="cos", sin="sin"):
        """Gives the heads' results, the keys and the values."""

        def heads(x):
            return net.Transpose(net.Reshape(x, [0, 0, -1, self.size]), perm=[0, 2, 1, 3])

        def turned(x):
            if not self.rotary:
                return x
            lower, upper = (
                net.Slice(x, [start], [end], [3], [1])
                for start, end in ((0, self.size // 2), (self.size // 2, 2**63 - 1))
            )
            swapped = net.Concat(net.Neg(upper), lower, axis=-1)
            return net.Add(net.Mul(x, cos), net.Mul(swapped, sin))

        def length(x, axis):
            return net.Unsqueeze(net.Gather(net.Shape(x), axis), [0])

        def repeated(x):
            if self.groups == self.heads:
                return x
            batch, rows, copies = length(x, 0), length(x, 2), self.heads // self.groups
            shape = net.Concat(batch, [self.groups, copies], rows, [self.size], axis=0)
            shape = net.Where(net.Equal(shape, [-1] * 5), [1] * 5, shape)
            expanded = net.Expand(net.Unsqueeze(x, [2]), shape)
            return net.Reshape(expanded, net.Concat(batch, [self.heads], rows, [self.size], axis=0))

        keys = net.Concat(past_keys, turned(heads(k)), axis=-2)
        values = net.Concat(past_values, heads(v), axis=-2)
        root, every = self.size**-0.25, repeated(keys)
        flipped = net.Mul(net.Transpose(every, perm=[0, 1, 3, 2]), root)
        bias = net.Where(net.Slice(mask, [0], length(every, 2), [3], [1]), 0.0, -np.inf)
        weights = net.Softmax(net.Add(net.MatMul(net.Mul(turned(heads(q)), root), flipped), bias))
        if self.zeroes_nan:
            weights = net.Where(net.IsNaN(weights), 0.0, weights)
        return net.Transpose(net.MatMul(weights, repeated(values)), perm=[0, 2, 1, 3]), keys, values

    def fused_feeds(self, pasts, new, room=None, is_packed=True):
        """`pasts` are the sequences' lengths, in a buffer of `room` rows."""
        parts = self.projections(len(pasts), new)
        return {
            **({"q": np.concatenate([*parts.values()], -1)} if is_packed else parts),
            **self.cache(len(pasts), room or max(pasts)),
            "lengths": np.int32(pasts) + np.int32(new - 1),
            "total": np.array(max(pasts) + new, np.int32),
        }

    def fused_model(self, is_packed=True, turned=None, **attributes):
        net = Net(opset=21)
        for name, x in self.fused_feeds([1], 1, is_packed=is_packed).items():
            net.input(name, x, [None] * x.ndim)
        projections = ("q", "", "") if is_packed else "qkv"
        inputs = *projections, "past_keys", "past_values", "lengths", "total"
        return with_contrib(net, *self.fused(net, inputs, turned, **attributes))

    def fused(self, net, inputs, turned=None, **attributes):
        angles = noise(POSITIONS, (turned or self.size) // 2)
        return net.GroupQueryAttention(
            *inputs,
            *((np.cos(angles), np.sin(angles)) if self.rotary else ()),
            out=[f"{name}{len(net.nodes)}" for name in ("attended", "keys", "values")],
            domain="com.microsoft",
            num_heads=self.heads,
            kv_num_heads=self.groups,
            do_rotary=int(self.rotary),
            **attributes,
        )


def with_contrib(net, *outputs):
    """A model of floats that may have ONNX Runtime's own ops."""
    model = net.model(*outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.ir_version = 10
    for output in model.graph.output:
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def in_groups(net, x, depth, columns, bits=4, group=32, accuracy_level=4, **form):
    """A MatMulNBits of random codes. `is_short` gives it steps that bfloat16 holds."""
    random, groups = np.random.default_rng(len(net.nodes)), depth // group
    codes = random.integers(256, size=(columns, groups, group * bits // 8), dtype=np.uint8)
    steps = noise(columns, groups, seed=len(net.nodes)) * np.float32(2.0 ** (2 - bits) / depth**0.5)
    if form.get("is_short"):
        steps = (steps.view(np.uint32) & 0xFFFF0000).view(np.float32)
    zeros = random.integers(256, size=(columns, -(-groups * bits // 8)), dtype=np.uint8)
    return net.MatMulNBits(
        *(x, codes, steps, zeros if form.get("has_zeros") else "", ""),
        noise(columns) if form.get("has_bias") else "",
        domain="com.microsoft",
        **{"K": depth, "N": columns, "bits": bits, "block_size": group},
        accuracy_level=accuracy_level,
    )
