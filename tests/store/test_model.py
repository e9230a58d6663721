import onnx
import pytest

from collage.store.model import Model
from tests.bundles import convolutions


def test_a_path_and_its_bytes_are_one_model(tmp_path):
    model = convolutions()
    onnx.helper.set_model_props(model, {"location": "Paris"})
    onnx.save(model, tmp_path / "any name.onnx")
    assert Model.of(tmp_path / "any name.onnx").key == Model.of(model.SerializeToString()).key


@pytest.mark.parametrize("location", ["weights", "größe.bin", "w" * 200])
def test_external_weights_are_part_of_it(location, tmp_path):
    path, copy = tmp_path / "model.onnx", tmp_path / "copy"
    onnx.save(convolutions(), path, save_as_external_data=True, location=location)
    copy.mkdir()
    Model.of(path).copy_to(copy)
    assert Model.of(copy / "model.onnx").key == Model.of(path).key
    (tmp_path / location).write_bytes((tmp_path / location).read_bytes()[::-1])
    assert Model.of(copy / "model.onnx").key != Model.of(path).key
