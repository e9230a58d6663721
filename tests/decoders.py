"""Attention over a cache, and small language models, as optimum and genai export them."""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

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


WORDS = 512


def _language_model(net, layer, depth, attend, dense):
    """Like Llama, with tied embeddings. `attend` takes a layer's number and its normalised rows."""
    width = layer.heads * layer.size
    table = net._named(noise(WORDS, width))

    def normalized(x):
        squares = net.ReduceMean(net.Pow(x, 2.0), [-1])
        return net.Mul(
            1 + noise(width) / 8, net.Mul(x, net.Div(1.0, net.Sqrt(net.Add(squares, 1e-5))))
        )

    x, presents = net.Gather(table, "input_ids"), []
    for number in range(depth):
        attended, *cache = attend(number, normalized(x))
        x = net.Add(x, dense(attended, width, width))
        gate, up = (dense(rows, width, 2 * width) for rows in [normalized(x)] * 2)
        gated = net.Mul(net.Mul(gate, net.Sigmoid(gate)), up)
        x = net.Add(net.Mul(x, 0.2), dense(gated, 2 * width, width))
        for side, own in zip(("key", "value"), cache, strict=True):
            (maker,) = (node for node in net.nodes if own in node.output)
            presents.append(name := f"present.{number}.{side}")
            for names in (maker.output, *(node.input for node in net.nodes)):
                names[:] = [name if each == own else each for each in names]
    return net.MatMul(net.Mul(normalized(x), 0.1), net.Transpose(table), out="logits"), *presents


def _dense(net, x, depth, columns):
    return net.MatMul(x, noise(depth, columns, seed=len(net.nodes)) / np.float32(depth**0.5))


def _pasts(net, layer, number):
    empty, dims = (
        np.zeros((1, layer.groups, 0, layer.size), np.float32),
        [None, layer.groups, None, layer.size],
    )
    return [net.input(f"past_key_values.{number}.{side}", empty, dims) for side in ("key", "value")]


def _tokens(net):
    return [
        net.input(name, np.int64([[1]]), [None, None]) for name in ("input_ids", "attention_mask")
    ]


def exported(layer, depth=2, net=None):
    """As optimum writes it. With a `net`, its outputs there."""
    own, width = net or Net(opset=18), layer.heads * layer.size
    ids, mask = _tokens(own)
    new, total = (own.Gather(own.Shape(x), 1) for x in (ids, mask))
    positions = own.Unsqueeze(own.Range(own.Sub(total, new), total, 1), [0, 1, 3])
    is_seen = own.LessOrEqual(own.Range(0, total, 1), positions)
    is_seen = own.And(is_seen, own.Unsqueeze(own.Cast(mask, to=TensorProto.BOOL), [1, 2]))
    angles = own.Mul(own.Cast(positions, to=TensorProto.FLOAT), np.tile(noise(layer.size // 2), 2))
    cos, sin = own.Cos(angles), own.Sin(angles)

    def attend(number, x):
        parts = (_dense(own, x, width, n * layer.size) for n in (layer.heads, *[layer.groups] * 2))
        heads, *cache = layer.attend(own, *parts, *_pasts(own, layer, number), is_seen, cos, sin)
        shape = own.Shape(x)
        sizes = (own.Unsqueeze(own.Gather(shape, axis), [0]) for axis in (0, 1))
        return own.Reshape(heads, own.Concat(*sizes, [-1], axis=0)), *cache

    outputs = _language_model(own, layer, depth, attend, partial(_dense, own))
    return outputs if net else own.model(*outputs)


def for_genai(layer, folder, depth=2, dense=_dense):
    """Writes a folder as onnxruntime-genai's builder does, whose words are single letters."""
    net, width = Net(opset=21), layer.heads * layer.size
    mask = _tokens(net)[1]
    lengths = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), [1]), to=TensorProto.INT32)
    total = net.Cast(net.Gather(net.Shape(mask), 1), to=TensorProto.INT32)

    def attend(number, x):
        packed = dense(net, x, width, width + 2 * layer.groups * layer.size)
        return layer.fused(net, (packed, "", "", *_pasts(net, layer, number), lengths, total))

    model = with_contrib(net, *_language_model(net, layer, depth, attend, partial(dense, net)))
    for output in model.graph.output:  # It crashes without their ranks.
        shape = (
            [None, None, WORDS]
            if output.name == "logits"
            else [None, layer.groups, None, layer.size]
        )
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    sides = "key", "value"
    decoder = {
        "session_options": {"provider_options": []},
        "filename": "model.onnx",
        "inputs": {name: name for name in ("input_ids", "attention_mask")}
        | {f"past_{side}_names": f"past_key_values.%d.{side}" for side in sides},
        "outputs": {"logits": "logits"}
        | {f"present_{side}_names": f"present.%d.{side}" for side in sides},
        **{"head_size": layer.size, "hidden_size": width, "num_hidden_layers": depth},
        **{"num_attention_heads": layer.heads, "num_key_value_heads": layer.groups},
    }
    about = {"type": "llama", "vocab_size": WORDS, "context_length": POSITIONS, "decoder": decoder}
    about |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    search = {"max_length": POSITIONS, "past_present_share_buffer": True}
    (folder / "genai_config.json").write_text(json.dumps({"model": about, "search": search}))
    letters = {letter: i for i, letter in enumerate(["<end>", *sorted(ByteLevel.alphabet())])}
    tokenizer = Tokenizer(BPE(letters, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<end>")
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "GPT2Tokenizer", **ends})
    )
    return folder


def generate(session, prompts, count=12):
    """The feeds of each call, for prompts of one length."""
    ids, calls = np.int64(prompts), []
    inputs = {own.name: own.shape for own in session.get_inputs()}
    pasts = [name for name in inputs if name.startswith("past")]
    cache = [np.zeros((len(ids), inputs[n][1], 0, inputs[n][3]), np.float32) for n in pasts]
    for step in range(count):
        mask = np.ones((len(ids), cache[0].shape[2] + ids.shape[1]), np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "use_cache_branch": np.array([step > 0])}
        feeds |= dict(zip(pasts, cache, strict=True))
        calls.append({name: feeds[name] for name in inputs})
        logits, *cache = session.run(None, calls[-1])
        ids = logits[:, -1:].argmax(axis=-1)
    return calls
