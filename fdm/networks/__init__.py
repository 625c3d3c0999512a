"""Networks. Each is built from a `Shape` and called with inputs and a noise level in [0, 1]."""

from fdm.diffusion.steering import Shape
from fdm.networks.mlp import MLP
from fdm.networks.operators import FNO, UNO
from fdm.networks.unet import UNet

__all__ = ["FNO", "MLP", "UNO", "Shape", "UNet"]
