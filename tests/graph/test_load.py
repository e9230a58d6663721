import gzip
import shutil
from importlib.metadata import version

import numpy as np
import onnx
import onnxruntime
import pytest

from collage import InputError
from collage.cli.main import main
from collage.graph import prepare
from collage.graph.prepare import open_model
from tests.nets import Net, graph_of, noise

WEIGHT = noise(32, 32)
FEEDS = {"x": noise(2, 32)}


def dense(opset=20):
    net = Net(opset)
    product = net.MatMul(net.input("x", FEEDS["x"]), WEIGHT)
    return net.model(net.Reshape(product, np.int64([4, 16])))


def save_with_data(folder):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="model.data", size_threshold=0)
    return path


def refusal(model, capsys):
    """The one line that the command prints."""
    output = model.parent / "bundle"
    assert main(["optimize", str(model), "-o", str(output)]) == 2
    printed = capsys.readouterr()
    *progress, message = printed.err.splitlines()
    assert all(line.startswith("[") for line in progress)
    assert not printed.out and not output.exists()
    return message


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (dense().SerializeToString()[:2000], "cut short"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"PK\x03\x04archive/data.pkl", "torch.onnx.export"),
        (b"\x80\x02}q\x00.", "torch.onnx.export"),
        (dense(opset=99).SerializeToString(), "older opset"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b'\x80\0\0\0\0\0\0\0{"weight":', "safetensors"),
        (b'<?xml version="1.0"?>\n<net name="a">', "OpenVINO's format"),
        (gzip.compress(dense().SerializeToString(), mtime=0), "unpack it"),
        (str(dense()).encode(), "ONNX as text"),
        (onnx.printer.to_text(dense()).encode(), "ONNX as text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_bad_file_gets_its_own_message(contents, message, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    assert message in refusal(tmp_path / "model.onnx", capsys)


def test_a_valid_ort_file_is_called_what_it_is(tmp_path, capsys):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(dense().SerializeToString(), options)
    assert "pass the .onnx file that it was converted" in refusal(tmp_path / "model.ort", capsys)


def test_a_cut_or_missing_data_file_is_named(tmp_path, capsys):
    model = save_with_data(tmp_path)
    (tmp_path / "model.data").write_bytes(bytes(100))
    assert "model.data is cut short" in refusal(model, capsys)
    (tmp_path / "model.data").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "model.data is a Git LFS pointer" in refusal(model, capsys)
    (tmp_path / "model.data").unlink()
    assert "model.data: No such file" in refusal(model, capsys)


def test_external_data_needs_the_models_path(tmp_path):
    with pytest.raises(InputError, match="pass the model's path"):
        open_model(save_with_data(tmp_path).read_bytes(), tmp_path)


def test_a_read_only_cache_of_links_is_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "mon modèle"
    save_with_data(blobs)
    snapshot.mkdir()
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
        (blobs / str(number)).chmod(0o444)
    graph = graph_of(snapshot / "model.onnx", FEEDS, tmp_path)
    shutil.rmtree(blobs)
    np.testing.assert_array_equal(graph.nodes[0].inputs[1].array(), WEIGHT)
    assert graph.nodes[1].outputs[0].static_shape == (4, 16)


def test_a_path_bytes_and_a_proto_are_one_model(tmp_path):
    model = dense()
    onnx.save(model, tmp_path / "model.onnx")
    sources = [tmp_path / "model.onnx", model.SerializeToString(), model]
    assert len({open_model(source, tmp_path).sha256 for source in sources}) == 1
    assert model == dense()
    with pytest.raises(InputError, match="is a dict"):
        open_model({}, tmp_path)


def test_the_hash_covers_external_data(tmp_path):
    model = save_with_data(tmp_path)
    before, data = open_model(model, tmp_path).sha256, tmp_path / "model.data"
    data.write_bytes(bytes(4) + data.read_bytes()[4:])
    assert open_model(model, tmp_path).sha256 != before


def test_a_function_that_calls_itself_is_refused(tmp_path):
    model = dense()
    call = onnx.helper.make_node("Again", ["x"], ["y"], domain="local")
    model.graph.node.append(call)
    model.functions.append(onnx.helper.make_function("local", "Again", ["x"], ["y"], [call], []))
    with pytest.raises(InputError, match="over 24 deep"):
        open_model(model, tmp_path)


def test_the_limits_are_refused_before_the_host_sees_the_model(tmp_path, monkeypatch):
    monkeypatch.delattr(prepare, "literal_session")
    long = dense()
    long.graph.node.extend([onnx.NodeProto(op_type="Neg")] * 99_999)
    with pytest.raises(InputError, match="over 100,000 nodes"):
        open_model(long, tmp_path)
    # The second is past what protobuf parses, and from version 7 on it says why.
    for depth in (25, 40) if int(version("protobuf").split(".")[0]) >= 7 else (25,):
        graph = (deep := dense()).graph
        for _ in range(depth):
            graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "innermost"
        with pytest.raises(InputError, match="over 24 deep"):
            open_model(deep, tmp_path)
