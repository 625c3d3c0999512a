"""Acoustic Born modelling and its adjoint, on deepwave."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fdm.errors import FdmError, require

STANDOFF = 8  # cells between the acquisition line and the top of the patch
ABSORBING = 10  # cells of absorbing boundary


@dataclass(frozen=True, kw_only=True)
class Survey:
    """A surface survey over a background whose speed rises linearly with depth.

    Args:
        shots: Sources, spread evenly. Every surface cell has a receiver.
        frequency: Peak frequency of the Ricker wavelet, in Hz.
        dz: Cell height in m.
        dx: Cell width in m.
        top_speed: Background speed at the surface, in m/s.
        bottom_speed: Background speed at the bottom of the patch, in m/s.
    """

    shots: int = 8
    frequency: float = 20.0
    dz: float = 12.5
    dx: float = 20.0
    top_speed: float = 2500.0
    bottom_speed: float = 4500.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require(0 < value < math.inf, f"survey.{name} is {value}; it must be positive")
        cells = min(self.top_speed, self.bottom_speed) / self.frequency / max(self.dx, self.dz)
        require(
            cells >= 4,
            f"a wavelength at {self.frequency} Hz spans {cells:.1f} cells and needs 4; lower "
            "survey.frequency or the cell size",
        )


class Born:
    """The map J from a speed perturbation (depth, trace) to records (shot, receiver, time)."""

    def __init__(self, survey: Survey, shape: tuple[int, ...]) -> None:
        try:
            import deepwave
        except ImportError as error:
            raise FdmError(
                "simulating pairs needs deepwave: run pip install '.[seismic]' in the checkout"
            ) from error
        self.propagate, self.survey = deepwave.scalar_born, survey
        # A blank rim: deepwave would extend the outermost cells into the absorbing layer.
        depth, width = shape[0] + STANDOFF + 1, shape[1] + 2
        speeds = torch.linspace(survey.top_speed, survey.bottom_speed, depth)
        self.background = speeds[:, None].expand(depth, width).contiguous()
        # Just under deepwave's stability limit, above which it would resample in time.
        self.dt = 0.59 / (float(speeds.max()) * math.hypot(1 / survey.dz, 1 / survey.dx))
        delay = 1.2 / survey.frequency
        path = math.hypot(2 * depth * survey.dz, width * survey.dx / 2)
        steps = math.ceil((path / float(speeds.mean()) + 2 * delay) / self.dt)
        self.wavelet = deepwave.wavelets.ricker(survey.frequency, steps, self.dt, delay)
        self.sources = torch.zeros(survey.shots, 1, 2, dtype=torch.long)
        self.sources[:, 0, 1] = ((torch.arange(survey.shots) + 0.5) * width / survey.shots).long()
        self.receivers = torch.zeros(survey.shots, width, 2, dtype=torch.long)
        self.receivers[..., 1] = torch.arange(width)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def __call__(self, perturbation: Tensor) -> Tensor:
        """It runs on a GPU if there is one. The records are where the perturbation is."""
        device = self.device
        return self.propagate(
            self.background.to(device),
            [self.survey.dz, self.survey.dx],
            self.dt,
            dv=torch.nn.functional.pad(perturbation.to(device), (1, 1, STANDOFF, 1)),
            source_amplitudes=self.wavelet.to(device).expand(self.survey.shots, 1, -1),
            source_locations=self.sources.to(device),
            sc_receiver_locations=self.receivers.to(device),
            pml_width=ABSORBING,
            pml_freq=self.survey.frequency,
        ).sc_receiver_amplitudes.to(perturbation.device)

    def noise(self, generator: torch.Generator) -> Tensor:
        """Gaussian records of unit variance with the wavelet's spectrum."""
        steps = len(self.wavelet)
        white = torch.randn(*self.receivers.shape[:2], steps, generator=generator)
        response = torch.fft.rfft(self.wavelet / self.wavelet.norm())
        return torch.fft.irfft(torch.fft.rfft(white) * response, steps)

    def image(self, perturbation: Tensor, noise: Tensor) -> Tensor:
        """The migrated image J^T (J m + noise) / shots, from one pass each way."""
        perturbation = perturbation.detach().requires_grad_()
        records = self(perturbation)
        (image,) = torch.autograd.grad(records, perturbation, records.detach() + noise)
        return image / self.survey.shots
