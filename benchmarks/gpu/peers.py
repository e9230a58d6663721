"""PyTorch at its best: eager in each layout, and compiled with max-autotune."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._inductor.config

from benchmarks.gpu import models
from benchmarks.menagerie.specimen import Sample


@dataclass(frozen=True)
class Contender:
    on_gpu: Callable[[], object]  # starts one pass over inputs that are there already
    on_arrays: Callable[[Sample], Any]


def contenders(name: str, feeds: Sample, *, is_half: bool) -> dict[str, Contender]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch._inductor.config.freezing = True
    dtype = torch.float16 if is_half else torch.float32
    layouts = [torch.contiguous_format, *[torch.channels_last] * (name == "resnet50")]
    # The last is compiled too. Without tensor cores, cuDNN prefers planar images.
    found, original = {}, models.module(name)
    for layout in layouts if is_half else layouts[::-1]:
        net = deepcopy(original).to("cuda", dtype, memory_format=layout)
        inputs = _on_gpu(feeds, dtype, layout)
        found[f"eager {layout}"] = _contender(partial(_forward, name, net, inputs), inputs, feeds)
    compiled = partial(_forward, name, torch.compile(net, mode="max-autotune"), inputs)
    return found | {"compile": _contender(compiled, inputs, feeds)}


def _on_gpu(feeds: Sample, dtype: Any, layout: Any = torch.contiguous_format) -> dict[str, Any]:
    tensors = {key: torch.from_numpy(array).cuda() for key, array in feeds.items()}
    return {
        k: x.to(dtype, memory_format=layout) if x.is_floating_point() else x
        for k, x in tensors.items()
    }


def _forward(name: str, net: Any, inputs: dict[str, Any]) -> Any:
    torch.compiler.cudagraph_mark_step_begin()
    with torch.no_grad():
        return net(**inputs)[models.OUTPUTS[name]]


def _contender(forward: Callable[[], Any], inputs: dict[str, Any], feeds: Sample) -> Contender:
    """Arrays travel through pinned memory, and are converted on the GPU."""
    for _ in range(4):
        shape = forward().shape
    staged = {key: torch.from_numpy(array).pin_memory() for key, array in feeds.items()}
    result = torch.empty(shape, pin_memory=True)

    def on_arrays(arrays: Sample) -> Any:
        for key, array in arrays.items():
            inputs[key].copy_(staged[key].copy_(torch.from_numpy(array)).cuda(non_blocking=True))
        return result.copy_(forward().float()).numpy()

    return Contender(forward, on_arrays)


def reference(name: str, feeds: Sample) -> Any:
    """In float64."""
    net = models.module(name, "eager").to("cuda", torch.float64)
    return _forward(name, net, _on_gpu(feeds, torch.float64)).cpu().numpy()
