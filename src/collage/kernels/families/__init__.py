"""The families of generated kernels: one module each, whose `FAMILY` is listed here."""

from collage.kernels.families import attention, chain, conv, depthwise, product, quantized

FAMILIES = [module.FAMILY for module in (attention, product, conv, depthwise, quantized, chain)]
