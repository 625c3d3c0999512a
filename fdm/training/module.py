"""The LightningModule: the bridge-sampling loss, and an average of the weights."""

import copy
import math
import time
from typing import Any, Literal

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from fdm.classes import defaults, differences, plain
from fdm.data.arrays import Gathered, parts
from fdm.data.base import FieldData
from fdm.data.batches import Batch
from fdm.diffusion.cascade import Cascade
from fdm.diffusion.steering import LearnedSteering
from fdm.errors import require
from fdm.model.checkpoint import AVERAGE, migrate
from fdm.model.fitting import fit_statistics
from fdm.model.model import Model, rebuild
from fdm.model.settings import Settings, built, require_known
from fdm.resources import require_memory
from fdm.sampling.noise import seeded
from fdm.sampling.sampler import Sampler
from fdm.space.layout import squeezed
from fdm.training.bridges import Bridges
from fdm.training.devices import has_fast_bf16, require_usable
from fdm.training.optimizer import Muon
from fdm.training.ranks import on_first_rank

BYTES_PER_VALUE = 100  # a lower bound, for any network
LEVELS = 8  # bins of the loss by noise level
DECAY = 0.6  # the share of the run over which the learning rate falls to zero
EXTRA = "_extra_state"  # torch's key for what get_extra_state returns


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
        sampler: How the model samples by default.
        seed: Of the first weights, the order of the examples and the noise.
        channel_axis: The axis of channels in the batches of your own loader, or 0 for none.
    """

    model: Model
    steering: LearnedSteering | Cascade  # the raw weights
    data: FieldData
    bridges: Bridges | None = None
    loaded_step = 0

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
        sampler: Sampler | None = None,
        seed: int = 0,
        channel_axis: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        require(0 < learning_rate < math.inf, f"`learning_rate` cannot be {learning_rate}")
        require(0 <= average < 1, f"`average` is {average}; it must lie in [0, 1)")
        require(optimizer in ("muon", "adam"), f"`optimizer` is {optimizer!r}, not muon or adam")
        require(times in ("log", "uniform"), f"`times` is {times!r}, not log or uniform")
        require(seed is not None and seed >= 0, f"`seed` is {seed}; it must be 0 or more")
        require_known(settings, [*defaults(Settings), *defaults(ForcedDiffusion)])
        self.settings, self.sampler = Settings(**settings), built(Sampler, sampler)
        self.channel_axis = channel_axis
        self.seed, self.bf16 = seed, bf16
        schedule = {"learning_rate": learning_rate, "warmup": warmup, "decay": decay}
        rest = {"optimizer": optimizer, "average": average, "times": times, "compile": compile}
        self.save_hyperparameters(
            plain(schedule | rest | {"bf16": bf16, "seed": seed}) | plain(self.settings)
        )

    def trained(self) -> Model:
        require(hasattr(self, "model"), "this module is not trained; fit it, or load a checkpoint")
        return self.model

    def sample(self, num: int = 1, **options: Any) -> np.ndarray:
        return self.trained().sample(num, **options)

    def recipe(self, data: FieldData) -> dict:
        """What must stay the same for a resumed run to be the same run."""
        training = {name: self.hparams[name] for name in ("optimizer", "times")}
        model = plain(self.settings) | training
        return {"model": model, "data": data.recipe(), "seed_everything": self.seed}

    def setup(self, stage: str) -> None:
        """The model takes its shape from the data. One that exists keeps its weights."""
        trainer: Any = self.trainer
        require(
            trainer.precision in ("32-true", "bf16-mixed"),
            f"`precision` cannot be {trainer.precision}, since the process needs float32; for a "
            "network in bfloat16 set `bf16`",
        )
        require_usable(device := trainer.strategy.root_device)
        if self.bf16 is None:
            self.bf16 = trainer.precision == "bf16-mixed" or has_fast_bf16(device)
        if isinstance(trainer.datamodule, FieldData):
            require(self.channel_axis is None, "give `channel_axis` to the DataModule")
            self.data = trainer.datamodule
        elif stage == "fit":
            known = hasattr(self, "model")
            axis = self.model.layout.channel_axis or 0 if known else self.channel_axis
            # The public attribute is set only once a resume has restored the loader.
            with seeded(self.seed):
                self.data = Gathered(trainer.fit_loop._data_source.dataloader(), axis)
        if stage == "fit":
            if not hasattr(self, "model"):
                self._build()
            self._attach(self.data)
            self.planned()  # so that a drift or a grid that cannot work is refused at once

    def _build(self) -> None:
        examples, batch = self.data.examples, self.data.batch_size
        train, layout = examples.train, examples.layout
        least = BYTES_PER_VALUE * batch * layout.size
        require_memory(least, f"a batch of {batch:,}", "lower `batch_size`")
        statistics = on_first_rank(
            self.trainer,
            lambda: fit_statistics(
                self.settings,
                layout,
                train.fields,
                train.conditions,
                examples.scale,
                examples.condition_layout,
                examples.gaps,
                train.corners,
                examples.memory,
                train.coarse,
            ),
        )
        with seeded(self.seed):
            self._adopt(Model(self.settings, layout, examples.condition_layout, statistics))

    def _adopt(self, model: Model) -> None:
        model.sampler, model.step = self.sampler or model.sampler, self.loaded_step
        self.model, self.settings = model.requires_grad_(False).eval(), model.settings
        self.steering = copy.deepcopy(model.steering).requires_grad_().train()
        if self.hparams["compile"]:
            for stage in self.steering.stages:
                stage.network.compile()

    def _attach(self, data: FieldData) -> None:
        model, examples = self.model, data.examples
        shapes = [
            [layout and layout.shape() for layout in (one.layout, one.condition_layout)]
            for one in (model, examples)
        ]
        require(
            shapes[0] == shapes[1],
            f"this model has fields and conditions of shapes {shapes[0]}, and the data {shapes[1]}",
        )
        model.origin = {"recipe": self.recipe(data), "data": data.source(), "files": data.files()}
        model.data, model.instrument, self.bridges = data, examples.instrument, None

    def objects(self) -> dict[str, Any]:
        """What a checkpoint may hold only the name of."""
        settings = self.settings
        return {"network": settings.network, "drift": settings.drift, "sampler": self.sampler}

    def get_extra_state(self) -> dict | None:
        return self.model.blueprint() if hasattr(self, "model") else None

    def set_extra_state(self, saved: dict) -> None:
        """The state dict builds the model that it needs, also after ranks were spawned."""
        if hasattr(self, "model"):
            return self.continue_from(saved)
        own = self.settings.network  # a name may have come from the checkpoint, and is not trusted
        require(
            not isinstance(own, str) or saved["settings"]["network"].startswith("fdm."),
            f"code is never stored; pass the class {saved['settings']['network']} as `network`",
        )
        require(
            callable(self.settings.drift) or not saved["settings"].get("drift"),
            "code is never stored; pass this model's `drift` as a function",
        )
        objects = {name: one for name, one in self.objects().items() if not isinstance(one, str)}
        self._adopt(rebuild(saved, (), **objects))

    def continue_from(self, saved: dict) -> None:
        """Take the statistics of an earlier model with this module's own settings."""
        changes = [how for _, how in differences(saved["settings"], plain(self.settings))]
        require(not changes, f"the checkpoint holds another model: {'; '.join(changes)}")
        self._adopt(rebuild(saved, None, **self.objects()))
        if self._trainer and self.trainer.state.fn == "fit" and hasattr(self, "data"):
            recipe = saved["recipe"]["data"]
            if recipe.get("checksum") == self.data.examples.identity.get("checksum"):
                self.data.continuing(recipe)
            self._attach(self.data)

    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint["fdm"] = checkpoint["state_dict"].pop(EXTRA)

    def on_load_checkpoint(self, checkpoint: dict) -> None:
        state = migrate(checkpoint, "the checkpoint")["state_dict"]
        for name in [name for name in state if name.startswith(AVERAGE)]:
            state.setdefault(name.removeprefix(AVERAGE), state[name])  # a saved model has no raw
        saved = state[EXTRA] = checkpoint["fdm"]
        asked = {k: v for k, v in plain(self.settings).items() if v != plain(Settings())[k]}
        for name in asked.keys() - {"network", "drift"}:
            changed = [*differences(saved["settings"].get(name), asked[name])]
            require(not changed, f"`{name}` is fixed by the checkpoint")
        self.loaded_step = checkpoint["global_step"]

    def configure_optimizers(self) -> Muon:
        named, muon = self.steering.named_parameters(), self.hparams["optimizer"] == "muon"
        return Muon(named, lr=self.hparams["learning_rate"], muon=muon, bf16=bool(self.bf16))

    def on_fit_start(self) -> None:
        self.model.train()  # until training starts, or Lightning warns of a module in eval mode

    def on_train_start(self) -> None:
        self.model.eval()
        self.model.step, self.steps = self.global_step, self.trainer.estimated_stepping_batches
        self.recent: list[Tensor] = []
        self.since, self.seen = time.monotonic(), 0

    def rate(self, step: int) -> float:
        """A function of the step alone, so that no scheduler has a state to restore."""
        remaining = max(0, 1 - step / self.steps) / DECAY if self.hparams["decay"] else 1
        rising = (step + 1) / max(1, self.hparams["warmup"])
        return self.hparams["learning_rate"] * min(rising, 1, remaining)

    def arranged(self, batch: Any) -> Batch:
        """A user's own batches are in their own axis order."""
        model = self.trained()
        if isinstance(batch, Batch):
            return batch
        found: list[Any] = []
        for x, layout in zip(parts(batch), (model.layout, model.condition_layout), strict=True):
            shape, wanted = None if x is None else x.shape[1:], layout and layout.shape()
            require(
                (x is None) == (layout is None) and squeezed(shape or ()) == squeezed(wanted or ()),
                f"a batch holds examples of shape {shape}, where this model has {wanted}",
            )
            if layout and x is not None:
                found.append(layout.from_file(x.reshape(len(x), *layout.shape())))
        return Batch(*found)

    def planned(self) -> Bridges:
        if self.bridges is None or self.bridges.model is not self.model:
            train = self.data.examples.train if hasattr(self, "data") else None
            self.bridges = Bridges(self.model, self.hparams["times"], bool(self.bf16), train)
        return self.bridges

    def losses(self, batch: Batch, key: list[int], training: bool) -> tuple[Tensor, Tensor]:
        """Each example's loss and clock. All randomness, dropout too, follows from the key."""
        key[-1] = key[-1] * self.trainer.world_size + self.global_rank
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        with torch.autocast(self.device.type, enabled=False):  # only the network may use bfloat16
            steering = self.steering if training else self.model.steering.eval()
            return self.planned().losses(steering, batch, seed)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        accumulate = self.trainer.accumulate_grad_batches
        place = self.global_step * accumulate + batch_idx % accumulate
        batch = self.arranged(batch)
        self.seen += len(batch.fields) * self.trainer.world_size
        return self.losses(batch, [1, self.seed, place], training=True)[0].mean()

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        step = self.global_step
        for group in optimizer.param_groups:
            group["lr"] = self.rate(step)
        optimizer.step(closure=optimizer_closure)
        averaged, raw = (
            torch.nn.ModuleList(stage.network for stage in one.stages)
            for one in (self.model.steering, self.steering)
        )
        with torch.no_grad():
            weight = 1 - min(self.hparams["average"], (1 + step) / (10 + step))
            torch._foreach_lerp_(list(averaged.parameters()), list(raw.parameters()), weight)
            for ours, theirs in zip(averaged.buffers(), raw.buffers(), strict=True):
                ours.copy_(theirs)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Means since the last logging step. Only there does the loss leave the device."""
        trainer: Any = self.trainer
        step = self.global_step
        self.recent.append(outputs["loss"])  # Lightning has divided it by the accumulation
        if step == self.model.step:
            return
        self.model.step = step
        loss = trainer.accumulate_grad_batches * torch.stack(self.recent).mean()
        rates, due = {}, step % (trainer.log_every_n_steps or 50) == 0 or step == self.steps
        if due or trainer.should_stop:  # when Lightning writes them
            rates["train/examples_per_second"] = self.seen / (time.monotonic() - self.since)
            rates["train/learning_rate"] = self.rate(step - 1)
        if due:
            require_finite_loss(float(loss := trainer.strategy.reduce(loss)), step)
            if self.bridges and self.bridges.paths:
                rates["train/effective_paths"] = self.bridges.checked_paths()
            self.recent, self.since, self.seen = [], time.monotonic(), 0
        self.log_dict({"train/loss": loss} | {k: torch.tensor(v) for k, v in rates.items()})

    def on_validation_start(self) -> None:
        self.totals = torch.zeros(2, LEVELS, dtype=torch.float64, device=self.device)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        """The averaged weights, on the same noise each time."""
        if (batch := self.arranged(batch)).counted:
            loss, tau = self.losses(batch, [0, batch_idx], training=False)
            level = (LEVELS * self.model.process.level(tau)).long().clamp(max=LEVELS - 1)
            self.totals.index_add_(1, level, torch.stack([loss, torch.ones_like(loss)]).double())

    def on_validation_epoch_end(self) -> None:
        sums, counts = self.trainer.strategy.reduce(self.totals, reduce_op="sum")
        name = "test/loss" if self.trainer.testing else "val/loss"
        self.log(name, sums.sum() / counts.sum(), prog_bar=True, sync_dist=True)
        for level in counts.nonzero()[:, 0].tolist():
            self.log(f"{name}_by_noise_{level}", sums[level] / counts[level], sync_dist=True)

    on_test_start, test_step = on_validation_start, validation_step
    on_test_epoch_end = on_validation_epoch_end


def require_finite_loss(value: float, step: int) -> None:
    require(
        math.isfinite(value),
        f"the loss is not finite by step {step}; the last good checkpoint is kept. Lower "
        "`learning_rate` and run it again",
    )
