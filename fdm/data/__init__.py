"""DataModules, their splits and their patches."""

import importlib
from typing import Any

__all__ = ["Arrays", "Fields", "Mixture", "MnistSdf", "Seismic"]


def __getattr__(name: str) -> Any:
    """They import Lightning, which the patches of `fdm simulate` do not need."""
    if name not in __all__:
        raise AttributeError(f"module 'fdm.data' has no attribute {name!r}")
    home = importlib.import_module(f"fdm.data.{name.removesuffix('Sdf').lower()}")
    return getattr(home, name)
