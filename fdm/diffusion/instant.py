"""The process at one clock, or at one for each example: a Gaussian's steering, and the loss."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from fdm.diffusion.process import Process


class Instant:
    """Each filter over the modes is computed once. `spread` is the deviation of z."""

    def __init__(self, process: Process, tau: Tensor | float) -> None:
        self.process, self.tau = process, tau
        self.u, self.sig = process.scales(tau)
        self.signal, self.noise = self.u.square(), self.sig.square()

    @cached_property
    def spread(self) -> Tensor:
        return torch.addcmul(self.noise, self.signal, self.process.variance).sqrt()

    @cached_property
    def weights(self) -> Tensor:
        """w of the loss (6), as a density in log tau."""
        return self.process.elapsed(self.tau) * self.signal / self.noise

    @cached_property
    def _narrow(self) -> tuple[Tensor, Tensor]:
        """A mode much wider than the reference counts as unit components about unknown centres.

        Their width then survives an error in the network.
        """
        narrow = self.process.variance.clamp(max=1)
        return narrow, torch.addcmul(self.noise, self.signal, narrow)

    def gaussian(self, z: Tensor) -> Tensor:
        """The steering of a Gaussian with independent modes."""
        narrow, total = self._narrow
        return self.sig / total * torch.addcmul(self.process.mean, self.u * (narrow - 1), z)

    @cached_property
    def scale(self) -> Tensor:
        """The size of what the true steering can add to that."""
        narrow, total = self._narrow
        return (
            torch.addcmul(self.signal * narrow**2, self.noise, self.process.variance).sqrt() / total
        )

    @cached_property
    def loss_weights(self) -> Tensor:
        """Each mode is weighted so that all send the network gradients of one size."""
        w, unavoidable = self.weights, self.process.variance.sqrt() / self.spread
        return w / (self.scale * unavoidable * w.sum(tuple(range(1, w.ndim)), keepdim=True))

    def bridge(self, y: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
        """z = u y + sig eps, and the target whose mean given z is the steering."""
        return torch.addcmul(self.u * y, self.sig, eps), torch.addcmul(
            self.sig * y, self.u, eps, value=-1
        )

    def loss(self, error: Tensor, total: Callable | None = None) -> Tensor:
        """The loss (6) of each example. A Gaussian no wider than the reference scores 1.

        `total` stands for the sum of the weighted errors' squares.
        """
        weight = self.loss_weights
        return total(error * weight.sqrt()) if total else (error**2 * weight).flatten(1).sum(1)
