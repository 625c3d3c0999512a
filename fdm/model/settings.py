"""What defines a model, apart from its data and its weights."""

import difflib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from torch import nn

from fdm.classes import defaults
from fdm.diffusion.covariance import Covariance, Spectrum
from fdm.diffusion.schedule import Schedule
from fdm.errors import require

Plain = bool | int | float | list | dict | None | str  # an untyped dict would keep "false" as text
Kind = TypeVar("Kind")


def built(kind: type[Kind], value: Any) -> Kind:
    """A group of settings may be given as a dictionary, which is also how it is stored."""
    if not isinstance(value, dict):
        return value
    require_known(value, defaults(kind))
    return kind(**value)


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        near = difflib.get_close_matches(name, known, 1)
        near = [f"max_{name}"] if f"max_{name}" in known else near
        require(
            name in known,
            f"there is no setting `{name}`" + "".join(f"; is it `{one}`?" for one in near),
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The process and the network.

    Args:
        gamma: 0 noises all modes at one rate; 1 brings them out from coarse to fine.
        covariance: The reference covariance.
        schedule: The noise schedule.
        band: Modes on each axis that the network learns. By default from the data's spectrum.
        modes: Modes on each axis of a sample. By default the training grid; further modes are
            Gaussian with a trace-class spectrum.
        cascade: Learn a band of over 4,096 modes in stages, the finer ones on crops. By default
            with the U-Net, if the spectrum falls.
        center: Subtract the data's mean first.
        linear: With a condition, subtract the best linear estimate first.
        bounds: The least and the greatest value, as [0,null], or [] for none. By default those
            that the data presses on. A dictionary gives them by variable.
        categories: Whether values are only those of the data. By default if it has at most 16.
        gain: Scale each cell by its own deviation. By default if those span a factor of 20.
        tau_min: The smallest clock that is trained. By default from the data's spectrum.
        drift: A bounded function of one normalised field, or its name as module.function. The
            reference process gets it as a drift; a size of 1 is sensible.
        network: fdm.networks.UNet, MLP, FNO or UNO, or your own class.
        network_args: Its keyword arguments.
    """

    gamma: float = 1.0
    covariance: Spectrum = Covariance()
    schedule: Schedule = Schedule()
    band: list[int] | None = None
    modes: list[int] | None = None
    cascade: bool | None = None
    center: bool = True
    linear: bool = True
    bounds: list[float | None] | dict[str, list[float | None]] | None = None
    categories: bool | dict[str, bool] | None = None
    gain: bool | None = None
    tau_min: float | None = None
    drift: str | Callable[..., Any] | None = None
    network: str | Callable[..., nn.Module] = "fdm.networks.UNet"
    network_args: dict[str, Plain] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1, f"`gamma` is {self.gamma}; it must lie in [0, 1]")
        for name in "band", "modes":
            require(
                np.ndim(value := getattr(self, name)) or value is None, f"`{name}` must be a list"
            )
        for name, kind in ("covariance", Covariance), ("schedule", Schedule):
            object.__setattr__(self, name, built(kind, getattr(self, name)))
        require(type(self.schedule) is Schedule, "`schedule` must be an fdm.Schedule")
