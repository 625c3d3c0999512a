"""What defines a model, apart from its data and its weights."""

from dataclasses import dataclass, field

from fdm.diffusion.covariance import Covariance
from fdm.diffusion.schedule import Schedule
from fdm.errors import require

Plain = bool | int | float | list | dict | None | str  # an untyped dict would keep "false" as text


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
        center: Subtract the data's mean first.
        linear: With a condition, subtract the best linear estimate first.
        tau_min: The smallest clock that is trained. By default from the data's spectrum.
        network: fdm.networks.UNet, MLP, FNO or UNO, or your own class.
        network_args: Its keyword arguments.
    """

    gamma: float = 1.0
    covariance: Covariance = Covariance()
    schedule: Schedule = Schedule()
    band: list[int] | None = None
    modes: list[int] | None = None
    center: bool = True
    linear: bool = True
    tau_min: float | None = None
    network: str = "fdm.networks.UNet"
    network_args: dict[str, Plain] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(0 <= self.gamma <= 1, f"gamma is {self.gamma}; it must lie in [0, 1]")

    @classmethod
    def from_dict(cls, plain: dict) -> "Settings":
        parts = {"covariance": Covariance, "schedule": Schedule}
        return cls(**{**plain, **{name: kind(**plain[name]) for name, kind in parts.items()}})
