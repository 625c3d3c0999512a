"""Forced diffusion models: distributions over functions, and posteriors of inverse problems."""

import importlib
from typing import TYPE_CHECKING, Any

from fdm.errors import FdmError

if TYPE_CHECKING:
    from fdm.model.checkpoint import load
    from fdm.posterior.operators import Blur, Downsample, Matrix, Points

__all__ = ["Blur", "Downsample", "FdmError", "Matrix", "Points", "load"]


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `fdm --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'fdm' has no attribute {name!r}")
    module = "fdm.model.checkpoint" if name == "load" else "fdm.posterior.operators"
    return getattr(importlib.import_module(module), name)
