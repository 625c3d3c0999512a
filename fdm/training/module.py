"""The LightningModule: the bridge-sampling loss, and an average of the weights."""

import copy
import math
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from fdm.data.base import VALIDATION_BATCHES, FieldData
from fdm.diffusion.steering import LearnedSteering
from fdm.errors import require
from fdm.model.checkpoint import FORMAT
from fdm.model.model import Model
from fdm.model.settings import Settings
from fdm.model.statistics import fit_statistics
from fdm.resources import require_memory
from fdm.sampling.sampler import Sampler
from fdm.training.optimizer import Muon
from fdm.training.ranks import on_first_rank

BYTES_PER_VALUE = 100  # a lower bound, for any network
LEVELS = 8  # bins of the loss by noise level
DECAY = 0.6  # the share of the run over which the learning rate falls to zero


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class ForcedDiffusion(LightningModule):
    """Learns the steering. `model` holds the averaged weights and is what samples.

    Args:
        learning_rate: The peak learning rate.
        optimizer: "muon" takes orthogonalised steps on hidden matrices and Adam's on the rest.
        warmup: Steps over which the learning rate rises.
        decay: Whether the learning rate falls to zero over the last 60% of the steps.
        average: The decay of the averaged weights. It starts lower, so early averages keep up.
        times: Training clocks are bell-shaped in "log" tau, or "uniform" in t as in the paper.
        bf16: Train the network in bfloat16. By default wherever the hardware has it.
        compile: Pass the network through torch.compile.
    """

    def __init__(
        self,
        *,
        learning_rate: float = 3e-3,
        optimizer: Literal["muon", "adam"] = "muon",
        warmup: int = 50,
        decay: bool = True,
        average: float = 0.999,
        times: Literal["log", "uniform"] = "log",
        bf16: bool | None = None,
        compile: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        require(
            0 < learning_rate < math.inf, f"learning_rate is {learning_rate}; it must be positive"
        )
        require(0 <= average < 1, f"average is {average}; it must lie in [0, 1)")
        self.settings = Settings(**settings)
        self.learning_rate, self.optimizer, self.warmup = learning_rate, optimizer, max(1, warmup)
        self.decay, self.average, self.times = decay, average, times
        self.bf16, self.compiled = bf16, compile
        self.seed, self.sampler = torch.initial_seed(), Sampler()
        self.statistics: dict[str, Tensor] | None = None  # a resumed run sets its own
        self.provenance: dict = {}

    def setup(self, stage: str) -> None:
        data: FieldData = self.trainer.datamodule  # type: ignore[attr-defined]
        examples = data.examples
        train, layout = examples.train, examples.layout
        least = BYTES_PER_VALUE * data.batch_size * layout.size
        require_memory(least, f"a batch of {data.batch_size:,}", "lower --data.batch_size")
        statistics = self.statistics or on_first_rank(
            self.trainer,
            lambda: fit_statistics(
                self.settings, layout, train.fields, train.conditions, examples.scale
            ),
        )
        torch.manual_seed(self.seed)
        self.model = Model(
            self.settings, layout, examples.condition_layout, statistics, sampler=self.sampler
        )
        self.steering = copy.deepcopy(self.model.steering)
        self.model.requires_grad_(False).eval()
        if self.compiled:
            self.steering.network.compile()
        if self.bf16 is None:
            self.bf16 = has_fast_bf16(self.trainer.strategy.root_device)

    def configure_optimizers(self) -> Muon:
        named, muon = self.steering.named_parameters(), self.optimizer == "muon"
        return Muon(named, lr=self.learning_rate, muon=muon, bf16=bool(self.bf16))

    def rate(self, step: int) -> float:
        """A function of the step alone, so that no scheduler has a state to restore."""
        remaining = (1 - step / self.trainer.max_steps) / DECAY if self.decay else 1
        return self.learning_rate * min((step + 1) / self.warmup, 1, remaining)

    def losses(
        self, steering: LearnedSteering, batch: dict, key: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Each example's loss and clock. All randomness, dropout too, follows from the key."""
        state = int(np.random.SeedSequence([*key, batch["number"]]).generate_state(1)[0])
        torch.default_generator.manual_seed(state)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(state)
        process, given = self.model.process, self.model.given(batch.get("conditions"))
        y = self.model.space.whiten(batch["fields"], given)
        strata = torch.arange(len(y), device=y.device) + torch.rand(len(y), device=y.device)
        tau, eps = process.training_clock(strata / len(y), self.times), torch.randn_like(y)
        force = steering(process.bridge(y, tau, eps), tau, given.context, bf16=bool(self.bf16))
        return process.loss(force, y, tau, eps), tau

    def training_step(self, batch: dict) -> Tensor:
        return self.losses(self.steering, batch, [1, self.seed])[0].mean()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        step = self.global_step
        for group in optimizer.param_groups:
            group["lr"] = self.rate(step)
        optimizer.step(closure=optimizer_closure)
        averaged, raw = self.model.steering.network, self.steering.network
        with torch.no_grad():
            weight = 1 - min(self.average, (1 + step) / (10 + step))
            torch._foreach_lerp_(list(averaged.parameters()), list(raw.parameters()), weight)
            for ours, theirs in zip(averaged.buffers(), raw.buffers(), strict=True):
                ours.copy_(theirs)

    def on_validation_start(self) -> None:
        self.totals = torch.zeros(2, LEVELS, dtype=torch.float64, device=self.device)

    def validation_step(self, batch: dict) -> None:
        """The averaged weights on fixed noise. Batches that even out the ranks don't count."""
        if batch["number"] < VALIDATION_BATCHES:
            loss, tau = self.losses(self.model.steering, batch, [0])
            level = (LEVELS * self.model.process.level(tau)).long().clamp(max=LEVELS - 1)
            self.totals.index_add_(1, level, torch.stack([loss, torch.ones_like(loss)]).double())

    def on_validation_epoch_end(self) -> None:
        sums, counts = self.trainer.strategy.reduce(self.totals, reduce_op="sum")
        self.validation = {"val/loss": float(sums.sum() / counts.sum())}
        for level in counts.nonzero()[:, 0].tolist():
            self.validation[f"val/loss_by_noise_{level}"] = float(sums[level] / counts[level])

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint["fdm"] = {"format": FORMAT, **self.model.blueprint(), **self.provenance}

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        """Lightning counts a batch that was fetched before the save as done. Take it back."""
        loop, step = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
        done = step * self.trainer.accumulate_grad_batches
        for part in "total", "current":
            counts = dict.fromkeys(("ready", "started", "processed", "completed"), done)
            loop["epoch_loop.batch_progress"][part] = counts
            loop["epoch_progress"][part] = {
                "ready": 1,
                "started": 1,
                "processed": 0,
                "completed": 0,
            }
        checkpoint["epoch"] = 0
