"""Noise schedules. The process depends on beta only through its integral, the clock."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fdm.errors import require

COSINE_OFFSET = 0.008
COSINE_CAP = 10.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """beta as a function of the time T - t that remains until the data.

    Args:
        kind: The shape of beta.
        T: The length of the time interval.
        beta: beta at the data. By default 0.1 for the linear schedule and 10 for the constant one.
        slope: The growth of the linear schedule for each unit of time.
        speed: A factor on beta. 1 / c_max^gamma gives the paper's unscaled process.
    """

    kind: Literal["constant", "linear", "cosine"] = "linear"
    T: float = 1.0
    beta: float | None = None
    slope: float = 19.9
    speed: float = 1.0

    def __post_init__(self) -> None:
        require(
            self.kind in ("constant", "linear", "cosine"), f"no schedule is called {self.kind!r}"
        )
        for name in "T", "beta", "slope", "speed":
            value = getattr(self, name)
            require(
                value is None or 0 < value < math.inf,
                f"schedule.{name} is {value}; it must be positive",
            )

    def clock(self, fraction: Tensor) -> Tensor:
        """tau when this `fraction` of the time T remains."""
        s = self.T * fraction
        if self.kind == "constant":
            return self.speed * (self.beta or 10.0) * s
        if self.kind == "linear":
            return self.speed * ((self.beta or 0.1) * s + self.slope * s**2 / 2)
        unit = math.pi / 2 / (1 + COSINE_OFFSET)
        ratio = torch.cos(unit * (fraction + COSINE_OFFSET)) / math.cos(unit * COSINE_OFFSET)
        return self.speed * self.T * -2 * ratio.clamp(min=math.exp(-COSINE_CAP / 2)).log()

    @property
    def end(self) -> float:
        """The clock at the noisy end, t = 0."""
        return float(self.clock(torch.ones((), dtype=torch.float64)))
