"""WebGPU runs on lavapipe. The same tests run on CUDA and TensorRT where there is a GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import collage
from collage.backends import providers
from collage.backends.registry import backends_of, installed_backends
from collage.bundle.steps import write_engine_step
from collage.confirm.accuracy import worst_error
from collage.errors import DeviceError
from collage.graph.extract import whole_model
from collage.plan.target import BackendSpec, Target
from collage.runtime import providers as runtime
from tests import tools
from tests.bundles import IMAGE, convolutions
from tests.nets import Net, graph_of, noise, on_host

# A call that falls back to the host warns, and would hide a broken step.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
TOLD = {"strategy": "greedy", "estimator": "mock", "budget": 1, "threads": 1}


def backend(name, **settings):
    return backends_of(Target(threads=1, backends=(BackendSpec(name, settings=settings),)))[name]


@pytest.fixture(scope="module")
def lavapipe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_ICD_FILENAMES", str(tools.conda_file("share/vulkan/icd.d/lvp_icd*.json")))
        patch.setenv(SOFTWARE, "1")
        providers._failure_to_start.cache_clear()
        assert backend("webgpu").unavailable() is None
        yield
    providers._failure_to_start.cache_clear()


@pytest.fixture(params=["webgpu", "cuda", "tensorrt"])
def device(request):
    if request.param == "webgpu":
        request.getfixturevalue("lavapipe")
    elif reason := backend(request.param).unavailable():
        pytest.skip(reason)
    return request.param


def planned_and_built(model, **options):
    return collage.build(model, collage.partition(model, **options))


def bundle_of(model, feeds, folder, make=planned_and_built, **options):
    make(model, inputs=feeds, **TOLD | options).save(folder / "bundle")
    steps = json.loads((folder / "bundle/manifest.json").read_text())["steps"]
    return collage.load(folder / "bundle", strict=True), [step["backend"] for step in steps]


def without_device(*arguments, **variables):
    """A process in which Vulkan finds no driver, whatever this machine has."""
    environment = {k: v for k, v in os.environ.items() if k not in (SOFTWARE, "PYTHONWARNINGS")}
    environment |= {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_a_kernel_the_host_and_a_device_share_a_model(device, tmp_path):
    pins = {"first*": "ort", "second*": device, "head pool": "ort", "head": "tvm"}
    options = {"pin": pins, "backends": ["tvm", device], "make": collage.optimize}
    session, steps = bundle_of(convolutions(), {"image": IMAGE}, tmp_path, **options)
    assert steps == ["ort", device, "ort"]
    for image in (IMAGE, noise(2, 32, 5, 9), IMAGE[:, :, ::2]):
        feeds = {"image": image}
        assert worst_error(session.run(None, feeds), on_host(convolutions(), feeds)) < 1e-4


def detour():
    """`far` and `mask` skip the host's step, and `both` goes to the host and the device."""
    net = Net()
    x = net.input("x", noise(3, 8), ["rows", 8])
    both = net.MatMul(x, noise(8, 8), out="both")
    far, mask = net.Tanh(both, out="far"), net.Greater(both, 0.0, out="mask")
    host = net.Add(both, net.input("bias", np.array(2, np.float32)), out="host")
    return net.model(net.Mul(net.Where(mask, far, host), both, out="y")), net.feeds


def test_tensors_stay_on_the_device_between_its_steps(device, tmp_path, monkeypatch):
    model, feeds = detour()
    session, steps = bundle_of(model, feeds, tmp_path, backends=[device], pin={"host": "ort"})
    assert steps == [device, "ort", device]
    run_keeping, calls = runtime.ProviderEngine.run_keeping, []

    def spy(engine, inputs, fetched, kept):
        places = [x.device_name() if hasattr(x, "device_name") else "host" for x in inputs]
        calls.append((sorted(places), fetched, sorted(kept)))
        return run_keeping(engine, inputs, fetched, kept)

    with monkeypatch.context() as patch:
        patch.setattr(runtime.ProviderEngine, "run_keeping", spy)
        [first] = session.run(None, feeds)
    memory = "webgpu" if device == "webgpu" else "cuda"
    assert calls == [
        (["host"], ["both"], ["both", "far", "mask"]),
        (sorted(["host", *[memory] * 3]), ["y"], []),
    ]

    def error(rows):
        given = feeds | {"x": noise(rows, 8)}
        return worst_error(session.run(None, given), on_host(model, given))

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(error, [0, 1, 3, 5] * 10)) < 1e-4
    assert worst_error([first], on_host(model, feeds)) < 1e-4  # Later calls left it alone.


def determinant():
    """No provider here has Det."""
    net = Net()
    x = net.Relu(net.input("x", noise(2, 3, 3), ["n", 3, 3]), out="before")
    return net.model(net.Abs(net.Det(x, out="det"), out="after")), net.feeds


def test_a_region_that_would_fall_to_the_cpu_is_invalid(device, tmp_path):
    graph = graph_of(*determinant(), tmp_path)
    assert [node.name for node in backend(device).supported(graph)] == ["before", "after"]
    with pytest.raises(DeviceError, match="leaves Det to the CPU"):
        write_engine_step(whole_model(graph), graph, backend(device), tmp_path / "step")


def test_arithmetic_on_sizes_does_not_split_a_region(device, tmp_path):
    net = Net()
    x = net.Relu(net.input("x", noise(2, 6), ["rows", "columns"]))
    rows = net.Mul(net.Gather(net.Shape(x), np.int64([0])), np.int64(2))
    model = net.model(net.Exp(net.Reshape(x, net.Concat(np.int64([-1]), rows, axis=0))))
    session, steps = bundle_of(model, net.feeds, tmp_path, backends=[device])
    assert steps == [device]
    feeds = {"x": noise(3, 4)}
    assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-4


def test_sizes_alone_stay_on_the_host(device):
    net = Net()
    model = net.model(net.Gather(net.Shape(net.input("ids", np.int64([1]), ["n"])), np.int64(0)))
    plan = collage.partition(model, inputs=net.feeds, backends=[device], **TOLD)
    assert [region.backend for region in plan.regions] == ["ort"]


def test_a_measured_region_pays_for_its_copies(lavapipe):
    net = Net()
    model = net.model(net.Relu(net.input("x", noise(64))))
    plan = collage.partition(model, inputs=net.feeds, backends="webgpu", threads=1, budget=60)
    assert (plan.search.estimator, plan.search.measured, plan.refused) == ("measure", 1, ())
    assert [region.backend for region in plan.regions] == ["ort"]


def test_webgpu_declines_what_it_gets_wrong_at_the_edges(lavapipe, tmp_path):
    net = Net()
    x, whole = net.input("x", noise(4)), net.input("whole", np.int32([1, 2]))
    outputs = [
        net.Pow(x, 2.0, out="square"),
        net.Pow(x, -1.0),
        net.Pow(whole, np.int32(2)),
        net.Cast(x, to=TensorProto.INT64),
        net.Asinh(x),
        net.ReduceLogSumExp(x),
    ]
    graph = graph_of(net.model(*outputs), net.feeds, tmp_path)
    assert [node.name for node in backend("webgpu").supported(graph)] == ["square"]


def test_a_bundle_runs_on_the_host_where_its_device_is_missing(lavapipe, tmp_path):
    net = Net()
    model = net.model(net.Neg(net.input("x", noise(2))))
    assert bundle_of(model, net.feeds, tmp_path, backends="webgpu")[1] == ["webgpu"]
    script = """if True:
        import sys, collage
        print(collage.load(sys.argv[1]).run(None, {"x": [1.0, 2.0]})[0])
        try:
            collage.load(sys.argv[1], strict=True)
        except collage.InputError as error:
            print(error)"""
    done = without_device("-c", script, tmp_path / "bundle")
    assert "[-1. -2.]" in done.stdout and "WebGpuExecutionProvider does not start" in done.stdout
    assert "It runs on plain ONNX Runtime" in done.stderr


@pytest.mark.parametrize("variables", [{}, {SOFTWARE: "1"}])
def test_without_a_device_webgpu_says_why_and_nothing_else(variables):
    done = without_device("-m", "collage", "backends", "--json", **variables)
    [webgpu] = [entry for entry in json.loads(done.stdout) if entry["name"] == "webgpu"]
    assert not webgpu["available"] and "GPU" in webgpu["reason"] and "driver" in webgpu["reason"]
    assert len(webgpu["reason"]) < 250 and done.stderr == ""


def test_the_gpu_comes_first_and_the_host_last():
    kinds = [each.kind for each in installed_backends(Target())[0]]
    assert list(dict.fromkeys(kinds)) == ["gpu", "kernel", "engine", "host"]
    assert kinds == sorted(kinds, key=kinds.index)


def test_any_provider_goes_by_its_name_and_gets_its_options(lavapipe, tmp_path):
    name = runtime.WEBGPU
    (tmp_path / "t.toml").write_text(f'[[backend]]\nname = "{name}"\npreferredLayout = "NCHW"\n')
    model, feeds = determinant()
    session, steps = bundle_of(model, feeds, tmp_path, target=tmp_path / "t.toml")
    assert steps == [name, "ort", name]
    assert worst_error(session.run(None, feeds), on_host(model, feeds)) < 1e-4
    assert "sideways" in backend(name, preferredLayout="sideways").unavailable()
    assert "sideways" in backend("webgpu", preferredLayout="sideways").unavailable()
    assert backend(name, enableGraphCapture=False).unavailable() is None


def test_a_provider_that_is_misnamed_or_misconfigured_gets_advice():
    assert "Did you mean 'CoreMLExecutionProvider'" in backend("CorMLExecutionProvider").missing()
    with pytest.raises(collage.InputError, match="give text, a number"):
        backend("CoreMLExecutionProvider", flags=[1])


@pytest.mark.parametrize(
    ("name", "settings", "options", "override"),
    [
        ("cuda", {}, {"device_id": "0", "use_tf32": "0"}, None),
        ("cuda", {"tf32": True, "device_id": 1}, {"device_id": "1", "use_tf32": "1"}, None),
        (runtime.CUDA, {}, {"use_tf32": "0"}, None),
        ("tensorrt", {}, {"device_id": "0", "trt_fp16_enable": "False"}, "0"),
        ("tensorrt", {"trt_fp16_enable": True}, {"device_id": "0", "trt_fp16_enable": "True"}, "0"),
        (runtime.TENSORRT, {"trt_dla_enable": False}, {"trt_dla_enable": "False"}, "0"),
        (
            "tensorrt",
            {"tf32": True, "fp16": True},
            {"device_id": "0", "trt_fp16_enable": "True"},
            None,
        ),
    ],
)
def test_precision_is_lowered_only_when_asked(name, settings, options, override, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    chosen = backend(name, **settings)
    provider = runtime.Provider(chosen.provider, dict(chosen.options))
    assert runtime._prepared_options(provider) == options
    assert os.environ.get("NVIDIA_TF32_OVERRIDE") == override


@pytest.mark.parametrize(
    ("name", "key", "value", "sent"),
    [
        ("cuda", "cudnn_conv_algo_search", "HEURISTIC", "HEURISTIC"),
        ("cuda", "cudnn_conv_use_max_workspace", False, "0"),
        ("cuda", "gpu_mem_limit", 2**33, "8589934592"),
        ("tensorrt", "trt_profile_max_shapes", "ids:8x512,mask:8x512", "ids:8x512,mask:8x512"),
        ("tensorrt", "trt_engine_cache_enable", True, "True"),
        ("tensorrt", "trt_builder_optimization_level", 1, "1"),
    ],
)
def test_a_providers_own_options_are_checked_and_passed_on(name, key, value, sent):
    assert dict(backend(name, **{key: value}).options)[key] == sent
    assert key not in dict(backend(name).options)
    with pytest.raises(collage.InputError, match=f"{key} is 1.5, but must be"):
        backend(name, **{key: 1.5})
    with pytest.raises(collage.InputError, match=f"Did you mean '{key}'"):
        backend(name, **{key[:-1]: value})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cuda", {"enable_cuda_graph": True}),
        ("tensorrt", {"trt_cuda_graph_enable": True}),
        (runtime.WEBGPU, {"enableGraphCapture": "1"}),
    ],
)
def test_graph_capture_is_refused(name, settings):
    with pytest.raises(collage.InputError, match="same addresses"):
        backend(name, **settings)


@pytest.mark.parametrize("name", ["tensorrt", runtime.TENSORRT])
def test_other_weights_never_share_a_cached_tensorrt_engine(name, tmp_path, monkeypatch):
    monkeypatch.setattr(providers, "ProviderEngine", lambda *_: None)  # It needs a GPU.
    cached = backend(name, trt_engine_cache_enable=True, trt_engine_cache_prefix="mine")

    def prefix(label, seed):
        (folder := tmp_path / label).mkdir()
        net = Net()
        model = net.model(net.MatMul(net.input("x", noise(2, 32)), noise(32, 32, seed=seed)))
        graph = graph_of(model, net.feeds, folder)
        write_engine_step(whole_model(graph), graph, cached, folder / "step")
        return runtime.Provider.read(folder / "step").options["trt_engine_cache_prefix"]

    first = prefix("first", 1)
    assert first.startswith("mine") and prefix("again", 1) == first != prefix("retrained", 2)


def test_products_keep_all_of_float32(device, tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input("x", noise(128, 128)), noise(128, 128, seed=1)))
    graph = graph_of(model, net.feeds, tmp_path)
    write_engine_step(whole_model(graph), graph, backend(device), tmp_path / "step")
    outputs = runtime.ProviderEngine(tmp_path / "step", 1)([net.feeds["x"]])
    assert worst_error(outputs, on_host(model, net.feeds)) < 1e-5  # TF32 rounds at 5e-4.


def test_an_overwritten_gpu_build_gets_the_command_that_mends_it(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    info = tmp_path / "onnxruntime_gpu-1.32.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.32.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("cuda", "tensorrt"):
        assert "pip install --force-reinstall --no-deps" in backend(name).unavailable()
