"""Synthetic pictures with the smoothness of photographs."""

import numpy as np

from .specimen import Array

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def pictures(count: int, channels: int, *extent: int) -> Array:
    """Return seeded pictures (or clips, given three extents), normalised as for ImageNet."""
    rng = np.random.default_rng(1)
    # Colour channels share most of their signal, as they do in a photograph.
    noise = rng.standard_normal((count, 1, *extent))
    noise = noise + 0.4 * rng.standard_normal((count, channels, *extent))

    # In natural images, amplitude falls about as fast as frequency rises.
    axes = tuple(range(2, noise.ndim))
    grid = np.meshgrid(*map(np.fft.fftfreq, extent), indexing="ij")
    frequency = np.maximum(np.linalg.norm(grid, axis=0), 1 / max(extent))
    spectrum = np.fft.fftn(noise, axes=axes) / frequency ** (len(extent) / 2 + 0.3)
    field = np.fft.ifftn(spectrum, axes=axes).real
    pixels = np.clip(0.45 + 0.22 * field / field.std(axes, keepdims=True), 0, 1)

    mean, std = (
        np.reshape(values[:channels], (channels, *[1] * len(extent)))
        for values in (IMAGENET_MEAN, IMAGENET_STD)
    )
    return np.ascontiguousarray((pixels - mean) / std, np.float32)
