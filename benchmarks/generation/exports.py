"""Each model as each tool's own exporter writes it."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.programs.environments import python_with

ROOT = Path("build/generation").absolute()
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", "text-generation"),
    "gpt2": ("openai-community/gpt2", "text-generation"),
    "flan_t5": ("google/flan-t5-small", "text2text-generation"),
    "whisper_base": ("openai/whisper-base", "automatic-speech-recognition"),
}


def optimum_python() -> Path:
    """optimum needs an older transformers than genai's exporter does."""
    return python_with(ROOT / "python", ["optimum[onnxruntime]", "torch==2.13.0", "sentencepiece"])


def once(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        shutil.rmtree(draft := path.with_name(f"{path.name}.draft"), ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(draft)
        draft.rename(path)
    return path


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def for_optimum(name: str) -> Path:
    (repo, task), tool = MODELS[name], optimum_python().with_name("optimum-cli")
    options = "export", "onnx", "-m", repo, "--task", f"{task}-with-past"
    return once(ROOT / name / "optimum", lambda path: _run(tool, *options, path))


def for_genai(name: str, precision: str) -> Path:
    tool = sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", MODELS[name][0]
    options = "-p", precision, "-e", "cpu", "-c", ROOT / "hub", "--extra_options", "hf_token=false"
    return once(ROOT / name / f"genai_{precision}", lambda path: _run(*tool, "-o", path, *options))


def for_ctranslate2(name: str) -> Path:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(MODELS[name][0])
    return once(
        ROOT / name / "ctranslate2",
        lambda path: converter.convert(str(path), quantization="float32"),
    )


def for_llama_cpp(name: str, kind: str) -> Path:
    from benchmarks.generation import gguf_file

    whole = once(ROOT / name / "F32.gguf", lambda path: gguf_file.write(MODELS[name][0], path))
    return once(ROOT / name / f"{kind}.gguf", lambda path: gguf_file.quantize(whole, kind, path))
