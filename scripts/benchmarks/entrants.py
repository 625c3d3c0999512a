"""azula's and diffusers' own models on pixels. Needs the `benchmark` extra."""

from abc import ABC, abstractmethod
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from azula import sample as samplers
from azula.denoise import KarrasDenoiser
from azula.nn.layers import SineEncoding
from azula.nn.unet import UNet
from azula.noise import VPSchedule
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from benchmarks.timing import GPU, clock
from fdm.training.devices import has_fast_bf16

BATCH, CATEGORIES = 32, 8
DEVICE = torch.device("cuda" if GPU else "cpu")
autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, has_fast_bf16(DEVICE))


def averaged(old: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return old.lerp(new, 1 - ((1 + count) / (10 + count)).clamp(max=0.999))


class Entrant(ABC):
    """Trained with Adam, and with fdm's batch, warm-up, decay, averaging and precision.

    Like fdm it standardises each channel, and rounds a channel of few values to those values.
    """

    SAMPLERS: ClassVar[dict]

    def __init__(
        self, fields: np.ndarray, periodic: bool, seconds: float, rate: float, width: int
    ) -> None:
        torch.manual_seed(0)
        began, x = clock(), torch.tensor(fields, device=DEVICE)
        self.shape, self.values = x.shape[1:], [one.unique() for one in x[:100].unbind(1)]
        self.scale, self.mean = torch.std_mean(x, (0, 2, 3), keepdim=True)
        x = (x - self.mean) / self.scale
        network = self.build(width, periodic).to(DEVICE, memory_format=torch.channels_last)
        average = AveragedModel(network, avg_fn=averaged)
        optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
        self.steps = 0
        while (left := 1 - (clock() - began) / seconds) > 0:
            self.steps += 1
            optimizer.param_groups[0]["lr"] = rate * min(self.steps / 50, 1, left / 0.6)
            optimizer.zero_grad()
            with autocast():
                loss = self.loss(network, x[torch.randint(len(x), (BATCH,))])
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1)
            optimizer.step()
            average.update_parameters(network)
        self.network = average.module.eval()

    @abstractmethod
    def build(self, width: int, periodic: bool) -> nn.Module: ...

    @abstractmethod
    def loss(self, network: nn.Module, x: Tensor) -> Tensor: ...

    @abstractmethod
    def denoise(self, x: Tensor, sampler: str, steps: int) -> Tensor: ...

    @torch.no_grad()
    def sample(self, num: int, *, seed: int, steps: int, integrator: str) -> np.ndarray:
        torch.manual_seed(seed)
        starts = torch.randn(num, *self.shape, device=DEVICE).split(1024 if GPU else BATCH)
        with autocast():
            x = torch.cat([self.denoise(one, integrator, steps) for one in starts])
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
    """Its U-Net in the preconditioning of Karras et al."""

    SAMPLERS: ClassVar = {
        "DDPM": samplers.DDPMSampler,
        "DDIM": samplers.DDIMSampler,
        "vAB": samplers.vABSampler,
        "xEAB": samplers.xEABSampler,
    }

    def build(self, width: int, periodic: bool) -> nn.Module:
        return KarrasDenoiser(Modulated(self.shape[0], width, periodic), VPSchedule())

    def loss(self, network: nn.Module, x: Tensor) -> Tensor:
        return network.loss(x, torch.rand(len(x), device=DEVICE))

    def denoise(self, x: Tensor, sampler: str, steps: int) -> Tensor:
        return self.SAMPLERS[sampler](self.network, steps=steps, silent=True)(x)


class Diffusers(Entrant):
    """Its UNet2DModel, which predicts v under the cosine schedule. It cannot wrap around."""

    process = DDPMScheduler(
        beta_schedule="squaredcos_cap_v2",
        prediction_type="v_prediction",
        clip_sample=False,
        timestep_spacing="trailing",
    )
    SAMPLERS: ClassVar = {
        "DDPM": DDPMScheduler.from_config,
        "DDIM": DDIMScheduler.from_config,
        "DPM++": DPMSolverMultistepScheduler.from_config,
        "DPM++ SDE": partial(
            DPMSolverMultistepScheduler.from_config, algorithm_type="sde-dpmsolver++"
        ),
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

    def loss(self, network: nn.Module, x: Tensor) -> Tensor:
        noise, t = torch.randn_like(x), torch.randint(len(self.process), (len(x),), device=DEVICE)
        predicted = network(self.process.add_noise(x, noise, t), t).sample
        return nn.functional.mse_loss(predicted, self.process.get_velocity(x, noise, t))

    def denoise(self, x: Tensor, sampler: str, steps: int) -> Tensor:
        scheduler = self.SAMPLERS[sampler](self.process.config)
        scheduler.set_timesteps(steps)
        for t in scheduler.timesteps:
            x = scheduler.step(self.network(x, t).sample.float(), t, x).prev_sample
        return x
