"""Forced diffusion models: distributions over functions, and posteriors of inverse problems."""

import importlib
from typing import Any

_HOMES = {
    "api.fitting": ["fit"],
    "api.judging": ["evaluate"],
    "api.writing": ["write"],
    "diffusion.covariance": ["Covariance"],
    "diffusion.schedule": ["Schedule"],
    "errors": ["FdmError", "Interrupted"],
    "io.stations": ["Stations"],
    "io.readers": ["Input", "Reading"],
    "model.model": ["Model", "load"],
    "model.observation": ["Correlated"],
    "posterior.operators": ["Blur", "Downsample", "Matrix", "Points"],
    "sampling.sampler": ["Sampler"],
    "training.callbacks.preview": ["Preview"],
    "training.loggers": ["Wandb"],
    "training.module": ["ForcedDiffusion"],
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    """Import torch and Lightning only when needed, so that `fdm --help` answers at once."""
    if name in ("data", "networks"):
        return importlib.import_module(f"fdm.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"fdm.{home}"), name)
    raise AttributeError(f"module 'fdm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "data", "networks"]
