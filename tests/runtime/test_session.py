import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import collage
from collage import InputError
from collage.confirm.accuracy import worst_error
from collage.runtime import ort
from collage.runtime.bundle import Bundle
from tests.bundles import IMAGE, PINS, built, convolutions, saved, with_failing_steps
from tests.nets import Net, noise, on_host

FEEDS = {"image": IMAGE}


def is_right(outputs, feeds=FEEDS):
    return worst_error(outputs, on_host(convolutions(), feeds)) < 1e-4


def test_several_bundles_serve_many_threads_without_falling_back(tmp_path, monkeypatch):
    assert [region.backend for region in built("mixed").plan.regions] == ["tvm", "ort", "openvino"]
    sessions = [collage.load(saved(kind, tmp_path)) for kind in PINS]
    monkeypatch.delattr(Bundle, "_plain_host")
    samples = [{"image": noise(1 + n % 2, 32, 9 + n, 20 - n)} for n in range(4)]
    expected = [on_host(convolutions(), feeds) for feeds in samples]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n: sessions[n % 3].run(None, samples[n % 4]), range(240)))
    assert max(worst_error(outputs, expected[n % 4]) for n, outputs in enumerate(results)) < 1e-4


FIRST_CALLS_AT_ONCE = """
import builtins, sys, time
from concurrent.futures import ThreadPoolExecutor
import collage, numpy

session, usual = collage.load(sys.argv[1], strict=True), builtins.__import__
# Bindings import as they set themselves up. A pause there lets the other threads in.
builtins.__import__ = lambda *names, **more: time.sleep(0.02) or usual(*names, **more)
feeds = {"image": numpy.ones((1, 32, 8, 8), "f")}
with ThreadPoolExecutor(8) as threads:
    results = threads.map(lambda _: session.run(None, feeds), range(8))
print(len({outputs[1].tobytes() for outputs in results}))
"""


@pytest.mark.parametrize("backend", ["ort", "tvm", "openvino", "mnn"])
def test_the_first_calls_of_a_process_may_come_at_once(backend, tmp_path):
    options = {"strategy": "greedy", "estimator": "mock", "budget": 1}
    pins = {"first*": backend, "second*": "ort", "head*": "ort"}
    collage.optimize(convolutions(), inputs=FEEDS, pin=pins, **options).save(tmp_path)
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", FIRST_CALLS_AT_ONCE, tmp_path]
    assert subprocess.check_output(command, timeout=60) == b"1\n"


@pytest.mark.parametrize("kind", PINS)
def test_wrong_feeds_raise_and_the_session_goes_on(kind, tmp_path):
    session = collage.load(saved(kind, tmp_path))
    for feeds, message in [
        ({}, "'image' is missing"),
        (FEEDS | {"imag": IMAGE}, "no input 'imag'"),
        ({"image": IMAGE.astype(np.float64)}, "is float64"),
        ({"image": IMAGE[:, :16]}, "shape 1x16x28x28"),
        ({"image": IMAGE[0]}, "shape 32x28x28"),
        ({"image": None}, "is object"),
        ([IMAGE], "pass a dict"),
    ]:
        with pytest.raises(InputError, match=message):
            session.run(None, feeds)
    with pytest.raises(InputError, match="Did you mean 'head'"):
        session.run(["heads"], FEEDS)
    for image in (IMAGE.tolist(), np.asfortranarray(IMAGE)):
        assert is_right(session.run(["second relu", "head"], {"image": image})[::-1])


def test_a_call_that_an_engine_declines_runs_on_the_host(tmp_path):
    feeds = {"image": IMAGE.copy()}
    feeds["image"][0, 0, 5, 5] = np.inf
    with pytest.warns(RuntimeWarning, match="ran on plain ONNX Runtime.*OpenVINO declines"):
        outputs = collage.load(saved("mixed", tmp_path)).run(None, feeds)
    np.testing.assert_equal(outputs, on_host(convolutions(), feeds))


@pytest.mark.parametrize("pattern", ["*.so", "step0.onnx", "*.kernels", "*.openvino"])
def test_a_changed_cut_or_missing_file_is_named(pattern, tmp_path):
    [file] = saved("mixed", tmp_path).glob(pattern)
    data = file.read_bytes()
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:100]):
        file.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{file.name} is cut short or changed"):
            collage.load(file.parent)
    file.unlink()
    with pytest.raises(InputError, match=f"{file.name} is missing"):
        collage.load(file.parent)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["outputs"].reverse(),
        lambda manifest: manifest["steps"].pop(),
        lambda manifest: manifest["steps"][0]["outputs"].append("image"),
        lambda manifest: manifest["inputs"][0]["shape"].__setitem__(1, None),
    ],
)
def test_a_changed_manifest_is_named(change, tmp_path):
    file = saved("mixed", tmp_path) / "manifest.json"
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps(manifest, indent=4, sort_keys=True))  # Its layout does not count.
    assert is_right(collage.load(file.parent).run(None, FEEDS))
    change(manifest)
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"manifest\.json is damaged"):
        collage.load(file.parent)


@pytest.mark.parametrize("name", ["source.onnx", "source.onnx.data"])
def test_strict_refuses_a_missing_or_changed_source(name, tmp_path):
    file = saved("engine", tmp_path) / name
    for damage, problem in [(lambda: file.write_bytes(b"?"), "changed"), (file.unlink, "missing")]:
        damage()
        with pytest.raises(InputError, match=f"{name} is .*{problem}"):
            collage.load(file.parent, strict=True)
    with pytest.warns(RuntimeWarning, match=f"{name} is missing.*declines will fail"):
        assert is_right(collage.load(file.parent).run(None, FEEDS))


def test_a_changed_source_is_never_run(tmp_path):
    file = saved("engine", tmp_path) / "source.onnx.data"
    file.write_bytes(file.read_bytes()[::-1])
    session = collage.load(file.parent)
    with pytest.raises(InputError, match=r"source\.onnx\.data is cut short or changed"):
        with_failing_steps(session).run(None, FEEDS)


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_any_null_or_mistyped_field_of_a_manifest_is_named(tmp_path):
    file = saved("mixed", tmp_path) / "manifest.json"
    manifest = json.loads(file.read_text())
    del manifest["checksum"]  # It is optional, and would catch most of these.
    for container, key in list(places(manifest)):
        right = container[key]
        may_be_null = key in ("isa", "frozen", "loader", "library") or isinstance(key, int)
        for wrong in [1.5, [[]], {"a": []}] + ([] if may_be_null else [None]):
            container[key] = wrong
            file.write_text(json.dumps(manifest))
            with pytest.raises(InputError, match=r"manifest\.json is damaged \(.*must be|unknown"):
                collage.load(file.parent)
        container[key] = right
    outside = {"files": manifest["files"] | {"../mine": ""}}
    for change in [{"threads": 0}, {"steps": []}, {"frozen": []}, {"source": ""}, outside]:
        file.write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=r"manifest\.json is damaged"):
            collage.load(file.parent)


@pytest.mark.parametrize(("cores", "asked", "used"), [(1, None, 1), (8, None, 2), (1, 3, 3)])
def test_the_plans_threads_are_capped_by_the_cores(cores, asked, used, tmp_path, monkeypatch):
    bundle, counts, usual = saved("host", tmp_path), [], ort.open_session
    monkeypatch.setattr("collage.runtime.bundle.usable_cpus", lambda: cores)

    def spy(model, options, *more):
        counts.append(options.intra_op_num_threads)
        return usual(model, options, *more)

    monkeypatch.setattr(ort, "open_session", spy)
    collage.load(bundle, threads=asked)
    assert counts == [used]


def test_an_engine_that_does_not_import_is_a_misfit(tmp_path, monkeypatch):
    bundle = saved("mixed", tmp_path)
    monkeypatch.setitem(sys.modules, "collage.runtime.openvino", None)
    with pytest.warns(RuntimeWarning, match="openvino does not load"):
        assert is_right(collage.load(bundle).run(None, FEEDS))


def test_what_is_no_bundle_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a bundle"):
        collage.load(tmp_path)
    for text, message in [("{", "is damaged"), ('{"collage_bundle": 99}', "upgrade Collage")]:
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(InputError, match=message):
            collage.load(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"isa": "future"}, {"versions": {"onnxruntime": "0.1"}}, {"versions": {"openvino": "0.1"}}],
)
def test_on_another_machine_the_model_runs_on_the_plain_host(change, tmp_path):
    bundle = saved("mixed", tmp_path)
    manifest = bundle / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    next(bundle.glob("*.so")).unlink()
    with pytest.warns(RuntimeWarning, match="plain ONNX Runtime"):
        assert is_right(collage.load(bundle).run(None, FEEDS))
    with pytest.raises(InputError, match="does not fit this machine"):
        collage.load(bundle, strict=True)


def test_a_graph_that_another_version_of_the_host_cannot_load_is_a_misfit(tmp_path, monkeypatch):
    def refusing(*_):
        onnxruntime.InferenceSession(b"not a model")

    bundle = saved("kernel", tmp_path)
    monkeypatch.setattr("collage.runtime.bundle.open_host_step", refusing)
    with pytest.raises(collage.CollageError, match="does not load"):
        collage.load(bundle)
    monkeypatch.setattr(ort, "VERSION", "1.20.0")
    with pytest.warns(RuntimeWarning, match=r"1\.20\.0 lacks something"):
        assert is_right(collage.load(bundle).run(None, FEEDS))


def test_serving_imports_no_compiler(tmp_path):
    script = (
        "import sys, collage, numpy; image = numpy.ones((1, 32, 8, 8), 'f');"
        "collage.load(sys.argv[1]).run(None, {'image': image}); print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, saved("kernel", tmp_path)])
    modules = set(printed.decode().split())
    assert "onnxruntime" in modules
    assert not modules & {"tvm", "tvm_ffi", "onnx", "onnx_ir", "openvino", "rich"}


def test_a_kernel_bundle_runs_in_stock_onnx_runtime(tmp_path):
    bundle = saved("kernel", tmp_path)
    [library] = bundle.glob("*.so")
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    assert is_right(onnxruntime.InferenceSession(bundle / "model.onnx", options).run(None, FEEDS))


def test_a_frozen_bundle_serves_only_its_samples_shapes(tmp_path):
    net = Net()
    model = net.model(net.Neg(net.input("x", noise(2, 3), ["a", "b"])))
    samples = [{"x": noise(2, 3)}, {"x": noise(4, 5)}]
    result = collage.optimize(model, inputs=samples, freeze=True, backends="ort", budget=1)
    result.save(tmp_path)
    session = collage.load(tmp_path)
    for feeds in samples:
        np.testing.assert_equal(session.run(None, feeds), [-feeds["x"]])
    with pytest.raises(InputError, match="frozen to x=2x3 or x=4x5, but got x=2x5"):
        session.run(None, {"x": noise(2, 5)})


@pytest.mark.filterwarnings("error:This call ran on plain ONNX Runtime")
def test_eight_threads_get_the_right_outputs_in_100_000_calls(tmp_path):
    session = collage.load(saved("kernel", tmp_path), threads=1)
    samples = [{"image": noise(1, 32, 1 + n, 4 - n)} for n in range(4)]
    alone = [session.run(None, feeds) for feeds in samples]
    assert all(map(is_right, alone, samples))
    expected = [[output.tobytes() for output in outputs] for outputs in alone]

    def client(first):
        turns = (n % 4 for n in range(first, first + 12_500))
        return sum(
            [y.tobytes() for y in session.run(None, samples[n])] == expected[n] for n in turns
        )

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(client, range(8))) == 100_000


def test_sizes_that_share_a_name_but_differ_are_the_hosts_error(tmp_path):
    net = Net()
    a, b = (net.input(name, noise(64, 256), ["rows", "columns"]) for name in "ab")
    model = net.model(net.Sin(net.Add(a, b)))
    options = {"pin": {"*": "tvm"}, "backends": "tvm", "estimator": "mock", "threads": 1}
    collage.build(model, collage.partition(model, inputs=net.feeds, **options)).save(tmp_path)
    session = collage.load(tmp_path)
    for shape in [(3, 256), (64, 100), (0, 256)]:
        with pytest.raises(Exception, match="broadcast"):
            session.run(None, {"a": noise(64, 256), "b": noise(*shape)})
