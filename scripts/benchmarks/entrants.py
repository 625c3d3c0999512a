"""azula's and diffusers' own models on pixels. Needs the `benchmark` extra."""

import math
from abc import ABC, abstractmethod
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from azula import sample as samplers
from azula.denoise import KarrasDenoiser
from azula.nn.layers import SineEncoding
from azula.nn.unet import UNet
from azula.noise import VESchedule
from diffusers import EDMDPMSolverMultistepScheduler, EDMEulerScheduler, UNet2DModel
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from benchmarks.timing import GPU, clock
from fdm.training.devices import has_fast_bf16

BATCH, CATEGORIES = 32, 8
NOISES = 0.02, 20.0  # the least and the greatest, for data of deviation 1
RANGES = {"whole": NOISES, "middle": (0.08, 4.0)}  # few steps may do better on less of it
MEDIAN, SPREAD = 0.4, 1.3  # of the log-normal noise in training
TICKS = 20  # diffusers embeds counts of steps, and a quarter of log sigma spans only two
DEVICE = torch.device("cuda" if GPU else "cpu")
autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, has_fast_bf16(DEVICE))


def averaged(old: list[Tensor], new: list[Tensor], count: Tensor) -> None:
    torch._foreach_lerp_(old, new, max(0.001, 9 / (10 + int(count))))


class Entrant(ABC):
    """The preconditioning and the log-normal noise of Karras et al.

    The libraries' usual uniform times learn digits several times more slowly. It trains with Adam,
    and with fdm's batch, warm-up, decay, averaging and precision. Like fdm it takes off the mean
    field, scales each channel, and starts from a Gaussian fit, and rounds a channel of few values.
    """

    SAMPLERS: ClassVar[dict]

    def __init__(
        self, fields: np.ndarray, periodic: bool, seconds: float, rate: float, width: int
    ) -> None:
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        began, x = clock(), torch.tensor(fields, device=DEVICE)
        self.shape, self.values = x.shape[1:], [one.unique() for one in x[:100].unbind(1)]
        self.mean, self.scale = x.mean(0), x.var(0).mean((1, 2), keepdim=True).sqrt()
        x = (x - self.mean) / self.scale
        self.factors = x[:2000] / len(x[:2000]) ** 0.5
        network = self.build(width, periodic).to(DEVICE, memory_format=torch.channels_last)
        average = AveragedModel(network, multi_avg_fn=averaged)
        optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
        self.steps, self.seconds = 0, seconds
        while (left := 1 - (clock() - began) / seconds) > 0:
            self.steps += 1
            optimizer.param_groups[0]["lr"] = rate * min(self.steps / 50, 1, left / 0.6)
            optimizer.zero_grad()
            sigma = MEDIAN * (SPREAD * torch.randn(BATCH, device=DEVICE)).exp()
            with autocast():
                loss = self.loss(network, x[torch.randint(len(x), (BATCH,))], sigma.clamp(*NOISES))
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
            average.update_parameters(network)
        self.network = average.module.eval()

    @classmethod
    def choices(cls) -> list[dict[str, str]]:
        return [{"integrator": one, "noises": part} for one in cls.SAMPLERS for part in RANGES]

    @abstractmethod
    def build(self, width: int, periodic: bool) -> nn.Module: ...

    @abstractmethod
    def loss(self, network: nn.Module, x: Tensor, sigma: Tensor) -> Tensor: ...

    @abstractmethod
    def denoise(self, x: Tensor, sampler: str, steps: int, noises: tuple) -> Tensor: ...

    @torch.no_grad()
    def sample(
        self,
        num: int,
        *,
        seed: int,
        steps: int,
        integrator: str = "multistep",
        noises: str = "whole",
    ) -> np.ndarray:
        torch.manual_seed(seed)
        x = torch.tensordot(torch.randn(num, len(self.factors), device=DEVICE), self.factors, 1)
        starts = (x + RANGES[noises][1] * torch.randn_like(x)).split(1024 if GPU else 64)
        with autocast():
            x = torch.cat([self.denoise(one, integrator, steps, RANGES[noises]) for one in starts])
        x = x.nan_to_num() * self.scale + self.mean
        for channel, values in zip(x.unbind(1), self.values, strict=True):
            if len(values) <= CATEGORIES:
                channel.copy_(values[(channel[..., None] - values).abs().argmin(-1)])
        return x.cpu().numpy()


class Modulated(nn.Module):
    def __init__(self, channels: int, width: int, periodic: bool) -> None:
        super().__init__()
        widths = width, 2 * width, 2 * width, 2 * width
        self.embed = nn.Sequential(SineEncoding(64, omega=1e2), nn.Linear(64, 64), nn.SiLU())
        self.unet = UNet(
            channels,
            channels,
            0,
            widths,
            [1] * 4,
            periodic=periodic,
            mod_features=64,
            norm="group",
            groups=4,
        )

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        return self.unet(x.contiguous(memory_format=torch.channels_last), self.embed(level))


class Azula(Entrant):
    SAMPLERS: ClassVar = {
        "multistep": samplers.vABSampler,
        "stochastic": samplers.DDPMSampler,
    }

    def build(self, width: int, periodic: bool) -> nn.Module:
        return KarrasDenoiser(Modulated(self.shape[0], width, periodic), VESchedule(*NOISES))

    def loss(self, network: nn.Module, x: Tensor, sigma: Tensor) -> Tensor:
        return network.loss(x, (sigma / NOISES[0]).log() / math.log(NOISES[1] / NOISES[0]))

    def denoise(self, x: Tensor, sampler: str, steps: int, noises: tuple) -> Tensor:
        denoiser = KarrasDenoiser(self.network.backbone, VESchedule(*noises))
        x = self.SAMPLERS[sampler](denoiser, steps=steps - 1, silent=True)(x)
        return denoiser(x, x.new_zeros(())).mean


class Diffusers(Entrant):
    """Its UNet2DModel cannot wrap around a periodic axis."""

    process = EDMEulerScheduler(*NOISES, sigma_data=1.0)
    SAMPLERS: ClassVar = {
        "multistep": EDMDPMSolverMultistepScheduler,
        "stochastic": partial(EDMDPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++"),
    }

    def build(self, width: int, periodic: bool) -> nn.Module:
        return UNet2DModel(
            in_channels=self.shape[0],
            out_channels=self.shape[0],
            block_out_channels=(width, 2 * width, 2 * width, 2 * width),
            down_block_types=("DownBlock2D",) * 4,
            up_block_types=("UpBlock2D",) * 4,
            layers_per_block=1,
            norm_num_groups=4,
        )

    def loss(self, network: nn.Module, x: Tensor, sigma: Tensor) -> Tensor:
        level, sigma = self.process.precondition_noise(sigma), sigma.view(-1, 1, 1, 1)
        noisy = x + sigma * torch.randn_like(x)
        out = network(self.process.precondition_inputs(noisy, sigma), TICKS * level).sample
        error = self.process.precondition_outputs(noisy, out, sigma) - x
        return ((1 + sigma**-2) * error.square()).mean()

    def denoise(self, x: Tensor, sampler: str, steps: int, noises: tuple) -> Tensor:
        scheduler = self.SAMPLERS[sampler](*noises, sigma_data=1.0)
        scheduler.set_timesteps(steps, DEVICE)
        for level in scheduler.timesteps:
            out = self.network(scheduler.scale_model_input(x, level), TICKS * level).sample
            x = scheduler.step(out.float(), level, x).prev_sample
        return x
