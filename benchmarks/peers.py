"""Each single engine on the original model, at its best settings for the given samples."""

import ctypes
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from collage.runtime import ort
from collage.runtime.ort import Feeds
from collage.runtime.steps import Run

Loader = Callable[[Path, Sequence[Feeds], int], Run]

_FLUSH_BITS = 0x8040  # flush to zero, and denormals are zero


def _fixed_shapes(samples: Sequence[Feeds]) -> dict[str, tuple[int, ...]] | None:
    """Where all samples are alike, a peer is told their shapes, which the bundle is not."""
    shapes = [{name: array.shape for name, array in feeds.items()} for feeds in samples]
    return shapes[0] if all(shape == shapes[0] for shape in shapes) else None


def onnxruntime_peer(model: Path, samples: Sequence[Feeds], threads: int) -> Run:
    options = ort.session_options(threads)
    if shapes := _fixed_shapes(samples):
        for value in onnx.load(model, load_external_data=False).graph.input:
            dims = value.type.tensor_type.shape.dim  # none, where the rank is not declared
            for dim, size in zip(dims, shapes[value.name], strict=False):
                if dim.dim_param:
                    options.add_free_dimension_override_by_name(dim.dim_param, size)
    if platform.machine() == "x86_64" and _has_denormal_weights(model):
        return _flushing_denormals(model, options)
    session = ort.open_session(model, options)
    return lambda feeds: session.run(None, feeds)


def _has_denormal_weights(model: Path) -> bool:
    graph = onnx.load(model).graph
    constants = (a.t for node in graph.node for a in node.attribute if a.name == "value")
    tensors = (t for t in (*graph.initializer, *constants) if t.data_type == onnx.TensorProto.FLOAT)
    sizes = (np.abs(onnx.numpy_helper.to_array(tensor)) for tensor in tensors)
    return any(np.any((own > 0) & (own < np.finfo(np.float32).tiny)) for own in sizes)


def _flushing_denormals(model: Path, options: Any) -> Run:
    """The host sets the mode of its own threads, and only once that of the calling one, for good.

    Other contenders share that thread, so here it has the mode for the length of each call.
    """
    libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()  # fenv_t, which ends in MXCSR
    libm.fegetenv(usual)
    flushing = (ctypes.c_uint32 * 8)(*usual[:7], usual[7] | _FLUSH_BITS)
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = ort.open_session(model, options)
    libm.fesetenv(usual)

    def run(feeds: Feeds) -> Any:
        libm.fesetenv(flushing)
        try:
            return session.run(None, feeds)
        finally:
            libm.fesetenv(usual)

    return run


def openvino_peer(
    model: Path, samples: Sequence[Feeds], threads: int, *, is_exact: bool = True
) -> Run:
    import openvino

    from collage.runtime.openvino import configuration

    core = openvino.Core()
    network = core.read_model(model)
    if shapes := _fixed_shapes(samples):
        network.reshape(shapes)
    precisions = () if is_exact else ("INFERENCE_PRECISION_HINT", "DYNAMIC_QUANTIZATION_GROUP_SIZE")
    settings = {key: x for key, x in configuration(threads).items() if key not in precisions}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def mnn_peer(model: Path, samples: Sequence[Feeds], threads: int) -> Run:
    import MNN

    converted = model.with_suffix(".mnn")
    if not converted.exists():
        # The bare extension: MNN's Python wrapper around it installs a package and uploads a log.
        words = ["mnnconvert", "-f", "ONNX", "--modelFile", model, "--MNNModel", converted]
        script = "import sys, _tools; _tools.mnnconvert(sys.argv[1:])"
        subprocess.run([sys.executable, "-c", script, *words], capture_output=True, check=False)
    if not converted.exists():
        raise RuntimeError("its converter refuses the model")
    inputs = list(samples[0])
    outputs = [value.name for value in onnx.load(model, load_external_data=False).graph.output]
    settings = {"backend": "CPU", "numThread": threads, "precision": "high"}
    manager = MNN.nn.create_runtime_manager((settings,))
    module = MNN.nn.load_module_from_file(
        str(converted),
        inputs,
        outputs,
        runtime_manager=manager,
        shape_mutable=_fixed_shapes(samples) is None,
        rearrange=True,
    )

    def tensor(array: Any) -> Any:
        is_float = array.dtype.kind == "f"
        data = np.ascontiguousarray(array, np.float32 if is_float else np.int32)
        kind = MNN.expr.float if is_float else MNN.expr.int
        return MNN.expr.const(data, list(array.shape), MNN.expr.NCHW, kind)

    def run(feeds: Feeds) -> list[Any]:
        results = module.forward([tensor(feeds[name]) for name in inputs])
        if len(results) != len(outputs):
            raise RuntimeError("it gives no outputs")
        # What `read` gives does not keep its variable alive.
        results = [MNN.expr.convert(result, MNN.expr.NCHW) for result in results]
        return [result.read().copy() for result in results]

    run.manager = manager  # type: ignore[attr-defined]  # The module needs it alive.
    return run


PEERS: Mapping[str, Loader] = {
    "ONNX Runtime": onnxruntime_peer,
    "OpenVINO": openvino_peer,
    "MNN": mnn_peer,
}
