"""The programs of app.py whose libraries take a `session`, with Collage's sessions in their place.

python sessions.py STORE LIBRARY INPUTS MINILM RESULTS.npz
"""

import sys
from pathlib import Path

import app
import numpy as np

import collage
from collage.store.folder import Store


class Watched(collage.InferenceSession):
    has_run = False

    def run(self, *arguments, **keywords):
        self.has_run = True
        return super().run(*arguments, **keywords)


def rapidocr(inputs, minilm, sessions):
    from omegaconf import flag_override
    from rapidocr import RapidOCR

    engine = RapidOCR()
    with flag_override(engine.cfg, "allow_objects", True):
        for stage in ("Det", "Cls", "Rec"):
            (name,) = (name for name in sessions if f"_{stage.lower()}" in name)
            engine.cfg[stage].session = sessions[name]
    return app.reading(inputs, engine)


def optimum(inputs, minilm, sessions):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(minilm)
    model = ORTModelForFeatureExtraction(config=config, session=sessions["model.onnx"])
    return app.embedding(inputs, minilm, model)


if __name__ == "__main__":
    store, library, *paths, output = sys.argv[1:]
    sessions = {own.about.name: Watched(own.bundles) for own in Store.open(Path(store)).entries()}
    program = {"rapidocr": rapidocr, "optimum": optimum}[library]
    np.savez(output, results=program(*map(Path, paths), sessions)())
    if not all(session.has_run for session in sessions.values()):
        sys.exit(f"{library} did not use the sessions that it was given.")
