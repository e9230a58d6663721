"""A bundle without its fallback: no model for plain ONNX Runtime, and no weights just for it."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx

from collage.bundle.plain_path import drop_costly_plain_paths
from collage.files import sha256
from collage.graph.weights import WeightFile, external_bytes, external_tensors
from collage.runtime.manifest import read_manifest


def write_without_fallback(bundle: Path, folder: Path) -> None:
    manifest = read_manifest(bundle)
    with_kernels = [step.file for step in manifest.steps if step.library]
    has_source = not manifest.is_host_alone
    left_out = manifest.with_data_files([*with_kernels, *[manifest.source] * has_source])
    for name in manifest.files.keys() - left_out:
        shutil.copyfile(bundle / name, folder / name)
    for name in with_kernels:
        model = onnx.load(bundle / name, load_external_data=False)
        drop_costly_plain_paths(model.graph)
        weights = WeightFile(folder / f"{name}.data")
        for tensor, _ in external_tensors(model):
            weights.store(tensor, external_bytes(tensor, bundle))
        (folder / name).write_bytes(model.SerializeToString())
    files = {path.name: sha256(path) for path in sorted(folder.iterdir())}
    source = "" if has_source else manifest.source
    replace(manifest, source=source, source_needs=[], files=files).write(folder)
    shutil.copyfile(bundle / "plan.json", folder / "plan.json")
