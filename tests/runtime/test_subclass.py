"""A bundle's session is one of ONNX Runtime's."""

import json
import pickle
import queue
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest

import collage
from collage.confirm.accuracy import worst_error
from collage.plan.machine import this_isa
from tests.bundles import IMAGE, convolutions, saved
from tests.nets import on_host

FEEDS = {"image": IMAGE}
NAMES = ["head", "second relu"]


def is_right(outputs):
    return worst_error(outputs, on_host(convolutions(), FEEDS)) < 1e-4


def by_binding(session):
    binding = onnxruntime.IOBinding(session)
    binding.bind_cpu_input("image", IMAGE)
    for name in NAMES:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def by_values(session):
    feeds = {"image": onnxruntime.OrtValue.ortvalue_from_numpy(IMAGE)}
    return [value.numpy() for value in session.run_with_ort_values(None, feeds)]


def by_callback(session):
    answers = queue.Queue()
    session.run_async(None, FEEDS, lambda outputs, _, error: answers.put(outputs), None)
    return answers.get(timeout=60)


def profiling(folder):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.intra_op_num_threads = 3
    return options


def ops_run(session):
    events = json.loads(Path(session.end_profiling()).read_text())
    return {event["args"]["op_name"] for event in events if "op_name" in event["args"]}


@pytest.mark.parametrize("call", [lambda s: s.run(None, FEEDS), by_binding, by_values, by_callback])
def test_every_kind_of_call_runs_the_kernels(call, tmp_path):
    options = profiling(tmp_path)
    providers = [("CPUExecutionProvider", {})]
    session = collage.InferenceSession(saved("kernel", tmp_path), options, providers)
    assert isinstance(session, onnxruntime.InferenceSession)
    assert is_right(call(session)) and "Kernel" in ops_run(session)
    assert session.get_session_options().intra_op_num_threads == 3
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL


def test_several_steps_bind_on_the_plain_model_with_one_warning(tmp_path):
    session = collage.load(saved("mixed", tmp_path))
    assert not hasattr(session, "_repr_html_") and not hasattr(session, "absent")
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    with pytest.warns(RuntimeWarning, match="--portable") as warned:
        assert is_right(by_binding(session)) and is_right(by_values(session))
    assert len(warned) == 1


def test_run_options_are_obeyed(tmp_path):
    options = onnxruntime.RunOptions()
    options.terminate = True
    with pytest.raises(Exception, match="terminate flag"):
        collage.load(saved("kernel", tmp_path)).run(None, FEEDS, options)


class Named(collage.InferenceSession):
    def __init__(self, path, options):
        self._before = 1
        super().__init__(path, options)
        self.after = 2


@pytest.mark.parametrize("kind", ["kernel", "mixed", "model.onnx"])
def test_a_subclass_is_pickled_with_its_options(kind, tmp_path):
    onnx.save(convolutions(), tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.execution_mode = 3, onnxruntime.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry(key := "session.intra_op.allow_spinning", "0")
    session = Named(tmp_path / kind if "." in kind else saved(kind, tmp_path), options)
    for _ in range(2):
        session = pickle.loads(pickle.dumps(session))
    assert (type(session), session._before, session.after) == (Named, 1, 2)
    assert session.get_session_options().get_session_config_entry(key) == "0"
    assert is_right(session.run(None, FEEDS))


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, {}),
        (None, FEEDS | {"other": IMAGE}),
        (None, {"image": IMAGE.astype("d")}),
        (None, {"image": IMAGE[0]}),
        (None, {"image": "text"}),
        (["absent"], FEEDS),
    ],
)
@pytest.mark.parametrize("kind", ["kernel", "mixed"])
def test_handlers_for_the_host_and_for_collage_both_catch_bad_feeds(kind, names, feeds, tmp_path):
    with pytest.raises(Exception) as usual:
        onnxruntime.InferenceSession(convolutions().SerializeToString()).run(names, feeds)
    with pytest.raises(usual.type) as raised:
        collage.load(saved(kind, tmp_path)).run(names, feeds)
    assert isinstance(raised.value, collage.InputError)


def test_a_provider_that_is_absent_keeps_the_kernels_and_a_device_ends_them(tmp_path, monkeypatch):
    wanted = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    session = collage.InferenceSession(saved("kernel", tmp_path), profiling(tmp_path))
    session.set_providers(wanted)
    assert is_right(session.run(None, FEEDS)) and "Kernel" in ops_run(session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: wanted)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider' is not in available"):
        session.set_providers(wanted)
    assert is_right(session.run(None, FEEDS)) and "Kernel" not in ops_run(session)


def test_a_folder_of_kinds_gives_the_one_for_this_cpu(tmp_path):
    own, kinds = saved("kernel", tmp_path), tmp_path / "kinds"
    for name in {"amx", "avx2", "neon"} - {this_isa().name}:
        manifest = shutil.copytree(own, kinds / name) / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"isa": "future"}))
    with pytest.warns(RuntimeWarning, match="does not fit"):
        assert is_right(collage.load(kinds).run(None, FEEDS))
    own.rename(kinds / this_isa().name)
    assert is_right(collage.load(kinds, strict=True).run(None, FEEDS))
    assert Path(collage.load(kinds)._model_path).parent == kinds / this_isa().name
