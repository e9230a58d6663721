"""ResNet-50 and BERT-base with seeded weights, in PyTorch and in ONNX. They need no network."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers

from benchmarks.menagerie.export import export
from benchmarks.menagerie.specimen import Sample

OUTPUTS = {"resnet50": "logits", "bert": "last_hidden_state"}
LENGTH = 128
_BRANCH_GAIN = 0.3  # as in the menagerie's seeded networks


def sample(name: str, batch: int, seed: int = 0) -> Sample:
    rng = np.random.default_rng(seed)
    if name == "resnet50":
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    is_text = np.arange(LENGTH) < rng.integers(LENGTH // 2, LENGTH, (batch, 1))
    tokens = rng.integers(1000, 30000, (batch, LENGTH)) * is_text
    return {"input_ids": tokens, "attention_mask": is_text.astype(np.int64)}


def module(name: str, attention: str = "sdpa") -> Any:
    torch.manual_seed(0)
    if name == "bert":
        config = transformers.BertConfig(attn_implementation=attention)
        return transformers.BertModel(config, add_pooling_layer=False).eval()
    net = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    layers = {path: part for path, part in net.named_modules() if hasattr(part, "normalization")}
    with torch.no_grad():
        for path, part in layers.items():
            part.normalization.momentum = 1.0
            part.normalization.weight *= _BRANCH_GAIN if path.endswith("layer.2") else 1
        net.train()(torch.from_numpy(sample(name, 4, seed=9)["pixel_values"]))
    net.eval()
    for part in layers.values():  # Folded for every contender.
        part.convolution = torch.nn.utils.fuse_conv_bn_eval(part.convolution, part.normalization)
        part.normalization = torch.nn.Identity()
    return net


def write(name: str, path: Path) -> None:
    model = export(
        module(name, "eager"), OUTPUTS[name], {0: "batch"}, sample(name, 2), sample(name, 3)
    )
    onnx.save(model, path)
