"""The families of generated kernels: one module each, whose `FAMILY` is listed here."""

from collage.kernels.families import (
    attention,
    chain,
    conv,
    depthwise,
    product,
    quantized,
    recurrent,
)

_MODULES = attention, product, conv, depthwise, quantized, recurrent, chain
FAMILIES = [module.FAMILY for module in _MODULES]
