"""DataModules, their splits and their patches."""

from fdm.data.arrays import Arrays
from fdm.data.fields import Fields
from fdm.data.mixture import Mixture
from fdm.data.mnist import MnistSdf
from fdm.data.seismic import Seismic

__all__ = ["Arrays", "Fields", "Mixture", "MnistSdf", "Seismic"]
