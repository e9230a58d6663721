"""Export a transformers model through PyTorch, which is imported only when that happens."""

import io
import warnings
from typing import Any

import numpy as np
import onnx

from .specimen import OPSET, Sample, run


def export(
    module: Any, output: str, axes: dict[int, str], example: Sample, check: Sample, **options: Any
) -> onnx.ModelProto:
    """Trace `module(**example, **options)`, keeping the field `output` of its result.

    `axes` names the open dimensions, which all inputs and the output share. A trace can freeze a
    length without saying so, so the result must match PyTorch on `check` too.
    """
    import torch

    class Positional(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)), **options)[output]

    def tensors(sample: Sample) -> tuple[Any, ...]:
        return tuple(torch.from_numpy(sample[name]) for name in example)

    positional = Positional().eval()
    file = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # `check` settles these
        expected = positional(*tensors(check)).numpy()
        torch.onnx.export(
            positional,
            tensors(example),
            file,
            input_names=list(example),
            output_names=[output],
            dynamic_axes=dict.fromkeys([*example, output], axes),
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    [actual] = run(model, check)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())
    return model
