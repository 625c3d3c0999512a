"""Muon (Jordan et al., "Muon: an optimizer for hidden layers in neural networks") with Adam.

torch's own Muon takes neither convolutions nor the parameters that need Adam.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NARROWEST = 16


def orthogonalize(stack: Tensor) -> Tensor:
    """Bring the singular values of each (wide) matrix near 1, by five Newton-Schulz steps."""
    for _ in range(5):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        stack = torch.baddbmm(stack, polynomial, stack, beta=3.4445)
    return stack


def is_hidden(name: str, parameter: Tensor) -> bool:
    return (
        name.endswith("weight")
        and not parameter.is_complex()
        and parameter.ndim >= 2
        and min(len(parameter), parameter[0].numel()) >= NARROWEST
    )


class Muon(torch.optim.AdamW):
    """AdamW, with orthogonalised momentum on hidden matrices if `muon` is set."""

    def __init__(
        self, named: Iterable[tuple[str, nn.Parameter]], *, lr: float, muon: bool, bf16: bool
    ) -> None:
        kinds = defaultdict(list)
        for name, parameter in named:
            kinds[muon and is_hidden(name, parameter), parameter.is_complex()].append(parameter)
        groups = [
            {"params": members, "muon": hidden, "fused": not is_complex}
            for (hidden, is_complex), members in kinds.items()
        ]
        super().__init__(groups, lr=lr, betas=(0.9, 0.99), weight_decay=0)
        self.precision = torch.bfloat16 if bf16 else torch.float32

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if group["muon"]:
                    self._orthogonal_step(group)
        super().step()
        return loss

    def _orthogonal_step(self, group: dict) -> None:
        """Uses up the gradients, so that Adam passes these parameters by."""
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for members in by_shape.values():
            for parameter in members:
                if parameter not in self.state:  # Adam expects a step in every state that it loads
                    self.state[parameter] = {"step": torch.zeros(()), "momentum": 0 * parameter}
            momenta = [self.state[parameter]["momentum"] for parameter in members]
            gradients = [parameter.grad for parameter in members]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)
            # Channels go last, which is how convolutions store their weights.
            stack = torch.stack([gradient.movedim(1, -1) for gradient in gradients])
            shape, stack = stack.shape, stack.flatten(2)
            stack = (stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(self.precision)
            wide = stack.shape[1] <= stack.shape[2]
            stack = orthogonalize(stack) if wide else orthogonalize(stack.mT).mT
            updates = stack.to(members[0].dtype).reshape(shape).movedim(-1, 2).unbind()
            # The size of a typical Adam update, so that one learning rate serves both.
            size = 0.2 * math.sqrt(max(stack.shape[1:]))
            torch._foreach_add_(members, updates, alpha=-group["lr"] * size)
            for parameter in members:
                parameter.grad = None
