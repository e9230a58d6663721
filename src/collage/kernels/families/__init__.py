"""The families of generated kernels: one module each, whose `FAMILY` is listed here."""

from collage.kernels.families import (
    attention,
    bottleneck,
    cached,
    chain,
    conv,
    depthwise,
    nbits,
    product,
    quantized,
    recurrent,
    shapes,
)

_MODULES = attention, product, conv, depthwise, bottleneck, quantized, recurrent, shapes, chain
FAMILIES = [*(module.FAMILY for module in _MODULES), product.SIBLINGS, cached.FAMILY, nbits.FAMILY]
