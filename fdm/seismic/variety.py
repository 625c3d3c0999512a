"""Other geology from one survey's patches, so that a model does not take its own for granted."""

import numpy as np
from scipy import fft, ndimage

from fdm.data.patches import Patches

STRETCH = 2.0  # the most that an axis is stretched or squeezed
DIP = 0.2  # the deviation of the added dip, in samples a trace
TILT = (-0.4, 0.8)  # of the amplitude spectrum, as a power of the vertical wavenumber
ROUGH = 0.5  # the most incoherent detail, as a share of the patch's size
LOUDNESS = 0.35  # the deviation of the log amplitude, which sets the ratio of signal to noise


def surroundings(patches: Patches, row: int) -> tuple[np.ndarray, np.ndarray]:
    """The ground around a patch that `patches` cover, and the patch's centre in it."""
    (number, *corner), size = patches.corners[row], np.array(patches.patch)
    same = patches.corners[patches.corners[:, 0] == number, 1:]
    low, high = np.maximum(corner - size, same.min(0)), np.minimum(corner + size, same.max(0))
    ground = patches.sections[number].cut(low, high - low + size)[0]
    if not (np.isfinite(ground).all() and ground.any(0).all()):  # gaps or dead traces
        return patches[np.array([row])][0, 0], (size - 1) / 2
    return ground, corner - low + (size - 1) / 2


def varied(patches: Patches, row: int, rng: np.random.Generator) -> np.ndarray:
    """The patch with another stretch, dip, spectrum, roughness and amplitude."""
    (ground, centre), size = surroundings(patches, row), np.array(patches.patch)
    down, across = STRETCH ** rng.uniform(-1, 1, 2)
    warp = np.array([[down, down * rng.normal(0, DIP)], [0, across * rng.choice([-1, 1])]])
    x = ndimage.affine_transform(
        ground, warp, centre - warp @ (size - 1) / 2, patches.patch, mode="reflect"
    )
    level, k = x.std(), np.arange(1, size[0] + 1)[:, None]
    x = fft.idct(fft.dct(x, axis=0) * k ** rng.uniform(*TILT), axis=0)
    detail = ndimage.gaussian_filter(rng.standard_normal(x.shape), rng.uniform(0.3, 1, 2))
    envelope = np.sqrt(x.var() + ndimage.gaussian_filter(x**2, 4))
    x = x + rng.uniform(0, ROUGH) * envelope * detail / (detail.std() * np.sqrt(2))
    return x * level / (x.std() or 1) * rng.lognormal(0, LOUDNESS)
