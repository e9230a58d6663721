"""Each test fails once a dependency no longer has what `collage/workarounds.py` leans on."""

import subprocess
import sys
from types import SimpleNamespace

import onnxruntime
import pytest

from collage.workarounds import is_host_field, name_model, ray_kept_local
from tests.bundles import convolutions


def printed(script, folder):
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True).split()


def test_tvm_would_import_pytorch_but_leaves_it_unimported_and_importable(tmp_path):
    (tmp_path / "torch.py").write_text("print('torch'); raise ImportError")
    assert "torch" in printed("import tvm", tmp_path)
    (tmp_path / "torch.py").write_text("print('torch')")
    script = "import collage.kernels.codegen.builder; print('tvm'); import torch"
    assert printed(script, tmp_path) == ["tvm", "torch"]


def test_the_hosts_session_keeps_its_state_in_private_fields():
    data, named = convolutions().SerializeToString(), SimpleNamespace()
    fields = vars(onnxruntime.InferenceSession(data))
    name_model(named, data)
    assert all(map(is_host_field, fields))
    assert vars(named) == {name: fields[name] for name in vars(named)}


def test_ray_reads_the_two_settings_that_keep_it_local(monkeypatch):
    import inspect

    import ray
    from ray._private import services

    def looks_outside(*_):
        pytest.fail("Ray has asked for its address as the network sees it.")

    monkeypatch.setattr(services, "node_ip_address_from_perspective", looks_outside)
    with ray_kept_local():
        assert services.get_node_ip_address() in ("127.0.0.1", "::1")
    source = inspect.getsource(inspect.getmodule(ray.init))
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in source


def test_mnn_exports_what_restarts_its_threads(tmp_path):
    script = "import MNN, collage.workarounds as w; w.restart_mnn_threads(1); print('restarted')"
    assert printed(script, tmp_path)[-1] == "restarted"
