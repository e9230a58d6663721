import shutil

import numpy as np
import onnx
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
    ],
    ids=["missing", "empty", "cut", "html", "lfs", "zip", "pickle", "opset"],
)
def test_a_bad_file_gets_its_own_message(contents, message, tmp_path, capsys):
    if contents is not None:
        (tmp_path / "model.onnx").write_bytes(contents)
    assert message in refusal(tmp_path / "model.onnx", capsys)


def test_a_cut_or_missing_data_file_is_named(tmp_path, capsys):
    model = save_with_data(tmp_path)
    (tmp_path / "model.data").write_bytes(bytes(100))
    assert "model.data is cut short" in refusal(model, capsys)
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


def test_limits_are_refused(tmp_path, monkeypatch):
    model = dense()
    call = onnx.helper.make_node("Again", ["x"], ["y"], domain="local")
    model.graph.node.append(call)
    model.functions.append(onnx.helper.make_function("local", "Again", ["x"], ["y"], [call], []))
    with pytest.raises(InputError, match="over 24 deep"):
        open_model(model, tmp_path)
    monkeypatch.setattr(prepare, "MAX_NODES", 1)
    with pytest.raises(InputError, match="over 1 nodes"):
        open_model(dense(), tmp_path)
