"""The parts of a model that training and sampling share."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fdm.classes import import_class, plain, require_stored
from fdm.diffusion.basis import corner
from fdm.diffusion.cascade import Cascade, Detail
from fdm.diffusion.correlations import Gaussians
from fdm.diffusion.drift import Drift
from fdm.diffusion.mixture import GaussianMixture
from fdm.diffusion.process import Process
from fdm.diffusion.steering import LearnedSteering
from fdm.errors import FdmError, first_line, require
from fdm.model.reaction import reaction
from fdm.model.settings import Settings
from fdm.networks import UNet
from fdm.sampling.noise import Noise
from fdm.sampling.sampler import Sampler
from fdm.space.layout import Layout
from fdm.space.space import Given, Space
from fdm.space.statistics import Statistics

Made = TypeVar("Made")


class Prior(nn.Module):
    """A distribution over functions, or one for each condition. Fields are (n, channel, *grid)."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        condition_layout: Layout | None,
        statistics: Statistics,
        *,
        sampler: Sampler = Sampler(),
        trust: Collection[str] | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.layout, self.condition_layout = settings, layout, condition_layout
        self.statistics, self.sampler = statistics, sampler
        self.memory: dict[str, tuple] = {}
        self.space = Space(layout, statistics)
        self.process = Process(
            self.space.c[corner(self.space.band)].contiguous(),
            pace=statistics.pace,
            gamma=settings.gamma,
            schedule=settings.schedule,
            mean=statistics.data_mean,
            variance=statistics.data_variance,
            tau_min=settings.tau_min or statistics.tau_min,
        )
        self.start = None
        if condition_layout is None:
            parts = ("weights", "means", "variances")
            self.start = GaussianMixture(*(getattr(statistics, f"start_{one}") for one in parts))
        self.reaction = None
        if settings.drift is not None:
            require(not self.space.gaps, "a `drift` needs examples without gaps")
            self.reaction = reaction(settings.drift, trust, layout, self.process)
        network, arguments = settings.network, settings.network_args
        if isinstance(network, str):
            require_stored(network, "network")
            network = import_class(network, nn.Module, trust)
        try:
            self.steering = self._steering(network, arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            name = plain(settings.network)
            raise FdmError(f"cannot build {name} with {arguments}: {first_line(error)}") from error

    def drift(self, given: Given) -> Drift | None:
        if self.reaction is None:
            return None
        mean, basis = given.mean[corner(self.space.band)], self.space.basis
        return Drift(self.reaction, self.process, basis, self.layout.grid, mean)

    def _steering(self, network: Any, arguments: dict) -> LearnedSteering | Cascade:
        space, statistics = self.space, self.statistics

        def stage(kind: type, process: Process, network: Any, **more: Any) -> LearnedSteering:
            centre = space.mean[corner(process.c.shape[1:])].contiguous()
            told = space.context_channels
            return kind(process, space.basis, network, centre=centre, context_channels=told, **more)

        first, *rest = self.process.parts(statistics.stages or [])
        fitted = None
        if statistics.correlations is not None and statistics.rest is not None:
            shares = torch.ones(1) if statistics.shares is None else statistics.shares
            centres = first.mean[None] if statistics.centres is None else statistics.centres
            fitted = Gaussians(shares, centres, statistics.correlations, statistics.rest)
        coarse = stage(LearnedSteering, first, network, gaussians=fitted, **arguments)
        local = (arguments if network is UNet else {}) | {"local": True}
        details = [stage(Detail, process, UNet, **local) for process in rest]
        return Cascade(self.process, [coarse, *details]) if details else coarse

    @property
    def device(self) -> torch.device:
        return self.space.c.device

    def remember(self, name: str, key: Any, make: Callable[[], Made]) -> Made:
        """What a posterior measured last under this name, if its key is the same."""
        if (found := self.memory.get(name)) is None or found[0] != key:
            found = None
            self.memory.pop(name, None)  # first, so that both are never held
            found = self.memory[name] = key, make()
        return found[1]

    def given(self, conditions: Tensor | None) -> Given:
        return self.space.given(None if conditions is None else conditions.to(self.device))

    @torch.no_grad()
    def draw(
        self,
        keys: Sequence[Sequence[int]],
        sampler: Sampler,
        grid: Sequence[int],
        conditions: Tensor | None = None,
    ) -> Tensor:
        """One sample for each key of the noise, with one condition each or one for all."""
        given = self.given(conditions)
        return self.space.decode(self.draw_whitened(keys, sampler, given), given, grid)

    @torch.no_grad()
    def draw_whitened(
        self, keys: Sequence[Sequence[int]], sampler: Sampler, given: Given
    ) -> Tensor:
        noise = Noise(keys, device=self.device)
        z = noise.normal(self.space.c.shape)  # modes above the band follow the reference
        steering = self.steering.bind(given.context, bf16=sampler.bf16)
        sampler, process = sampler.drifting(self.drift(given)), self.process
        if self.steering.gaussians and self.statistics.shares is not None:
            sampler, process = sampler.hurried(process, self.steering.gaussians)
        z[corner(self.space.band)] = sampler.draw(process, steering, self.start, noise)
        return z
