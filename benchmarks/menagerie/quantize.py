"""Static int8 quantisation by ONNX Runtime's own tool."""

import tempfile
from pathlib import Path

import onnx

from .specimen import Sample


def quantize(
    model: onnx.ModelProto,
    calibration: list[Sample],
    *,
    reduce_range: bool = True,
    ops: list[str] | None = None,
) -> onnx.ModelProto:
    """Return the model in QDQ form, with the settings that ONNX Runtime recommends for x86."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        samples = iter(calibration)

        def get_next(self) -> Sample | None:
            return next(self.samples, None)

    with tempfile.TemporaryDirectory() as scratch:
        prepared, quantized = Path(scratch, "prepared.onnx"), Path(scratch, "quantized.onnx")
        # Plain shape inference is enough for a convolutional network, and needs no sympy.
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            quantized,
            Reader(),
            quant_format=quantization.QuantFormat.QDQ,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            per_channel=True,
            reduce_range=reduce_range,  # Without VNNI, only 7-bit weights never saturate.
            op_types_to_quantize=ops,
        )
        return onnx.load(quantized)
