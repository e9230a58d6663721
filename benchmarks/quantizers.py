"""The engines' own ways to a lower precision, each at its recommended settings for this CPU."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx

from benchmarks.menagerie.quantize import quantize
from benchmarks.peers import Loader, onnxruntime_peer, openvino_peer
from collage.plan.machine import this_isa
from collage.runtime.ort import Feeds

# From a model, samples and whether it is a transformer, to the file at a path without its suffix.
Quantizer = Callable[[Path, Sequence[Feeds], bool, Path], Path]

_SATURATES = not this_isa().has_dot  # Weights must then keep to 7 bits.


def _dynamic(model: Path, samples: Sequence[Feeds], is_transformer: bool, stem: Path) -> Path:
    from onnxruntime.quantization import quantize_dynamic

    # Its integer convolutions are slower than floats, so it is advised for products alone.
    options = {"per_channel": True, "reduce_range": _SATURATES}
    path = stem.with_suffix(".onnx")
    quantize_dynamic(model, path, op_types_to_quantize=["MatMul", "Gemm"], **options)
    return path


def _static(model: Path, samples: Sequence[Feeds], is_transformer: bool, stem: Path) -> Path:
    ops = ["MatMul", "Gemm"] if is_transformer else None
    loaded = onnx.load(model)
    if loaded.opset_import[0].version < 13:  # which brought a scale for each channel
        loaded = onnx.version_converter.convert_version(loaded, 13)
    quantized = quantize(loaded, list(samples), reduce_range=_SATURATES, ops=ops)
    onnx.save(quantized, path := stem.with_suffix(".onnx"))
    return path


def _nncf(model: Path, samples: Sequence[Feeds], is_transformer: bool, stem: Path) -> Path:
    import os

    os.environ["NNCF_CI"] = "1"  # It sends no telemetry then.
    import nncf
    import openvino

    fix = nncf.OverflowFix.ENABLE if _SATURATES else nncf.OverflowFix.DISABLE
    quantized = nncf.quantize(
        openvino.Core().read_model(model),
        nncf.Dataset(list(samples)),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    openvino.save_model(quantized, path := stem.with_suffix(".xml"), compress_to_fp16=False)
    return path


def _as_it_is(model: Path, samples: Sequence[Feeds], is_transformer: bool, stem: Path) -> Path:
    return model


def _default_precision(model: Path, samples: Sequence[Feeds], threads: int) -> Callable:
    return openvino_peer(model, samples, threads, is_exact=False)


LOWERED_PEERS: Mapping[str, tuple[Quantizer, Loader]] = {
    "ORT dynamic": (_dynamic, onnxruntime_peer),
    "ORT static": (_static, onnxruntime_peer),
    "NNCF": (_nncf, _default_precision),
    "OpenVINO default": (_as_it_is, _default_precision),
}
