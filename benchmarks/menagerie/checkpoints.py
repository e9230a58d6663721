"""Trained ResNet weights, renamed to the layer names that `vision` uses."""

import re
import warnings

from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from .specimen import Array

# Applied in order. The target is torchvision's naming, with `X.norm` after the convolution `X`.
RENAMES = (
    # timm
    (r"\bbn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "downsample"),
    (r"downsample\.1", "downsample.norm"),
    # transformers
    (r"resnet\.embedder\.embedder", "conv1"),
    (r"resnet\.encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"\.layer\.(\d)", lambda match: f".conv{int(match[1]) + 1}"),
    (r"shortcut", "downsample"),
    (r"\.convolution", ""),
    (r"normalization", "norm"),
    (r"classifier\.1", "fc"),
)


def resnet_weights(repo: str) -> dict[str, Array] | None:
    """Return the repo's state dict, or None with a warning where it cannot be downloaded."""
    try:
        path = hf_hub_download(repo, "model.safetensors")
    except Exception as error:  # the hub's and its HTTP client's errors share no other base
        warnings.warn(f"Cannot download {repo}, so its weights are seeded: {error}", stacklevel=2)
        return None
    return {_rename(key): array for key, array in load_file(path).items()}


def _rename(key: str) -> str:
    for pattern, replacement in RENAMES:
        key = re.sub(pattern, replacement, key)
    return key
