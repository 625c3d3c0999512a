"""Readers, writers and DataModules."""

import importlib
from typing import Any

_HOMES = {"Fields": "fields", "Mixture": "mixture", "MnistSdf": "mnist", "Seismic": "seismic"}


def __getattr__(name: str) -> Any:
    """The DataModules import Lightning, which sampling does not need."""
    if name not in _HOMES:
        raise AttributeError(f"module 'fdm.data' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fdm.data.{_HOMES[name]}"), name)
