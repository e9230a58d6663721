"""The benchmark's ONNX models, each with a sample to tune on and other samples to time.

Every model needs numpy, onnx, onnxruntime, huggingface_hub and safetensors. A few need more, but
only to be built, not to be reused:

    minilm, minilm_int8    tokenizers
    bert, gpt2, whisper    torch, transformers
    vit, detr              the same
    ocr_*, silero_vad      pip, to fetch a wheel; and scikit-image
    kokoro                 npm, to fetch a voice
"""

import os

# ONNX Runtime reads this when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from .catalogue import DEFAULT_ROOT, NAMES, SHIPPED, Entry, build

__all__ = ["DEFAULT_ROOT", "NAMES", "SHIPPED", "Entry", "build"]
