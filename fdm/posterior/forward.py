"""Find out what a user's function of one field is: linear, differentiable, or a black box."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fdm.errors import FdmError, first_line, require
from fdm.posterior.measurement import DENSE_ENTRIES
from fdm.posterior.operators import BuiltIn, Map, Matrix, Operator, Points
from fdm.space.layout import Layout
from fdm.space.space import Space

STEP = 1e-3  # of the way between two fields, for the finite difference that checks a gradient
SLOPE_ERROR, LINEAR_ERROR = 0.2, 1e-4  # relative; both allow for a solver in float32
MAX_CELLS = 8192  # a linear black box is called once for each


@dataclass(frozen=True)
class Forward:
    """Fields (n, channel, *grid) in the user's units to values (n, *shape), in float64."""

    function: Map
    name: str
    linear: bool = False  # or affine
    differentiable: bool = False

    def __call__(self, fields: Tensor) -> Tensor:
        try:
            values = self.function(fields)
        except FdmError:
            raise
        except Exception as error:  # the user's code can fail in any way
            raise FdmError(f"the operator {self.name} failed: {first_line(error)}") from error
        if bad := int((~values.isfinite()).reshape(len(values), -1).any(1).sum()):
            low, high = fields.detach()[fields.isfinite()].aminmax()
            raise FdmError(
                f"the operator {self.name} returned NaN or infinity for {bad} of {len(values)} "
                f"fields, which run from {low:.4g} to {high:.4g}; it must accept fields a little "
                "outside the data's range, so clip them inside it"
            )
        return values


def name_of(operator: object) -> str:
    return getattr(operator, "__name__", type(operator).__name__)


def _within(function: Map, inside: Tensor, averages: bool) -> Map:
    """Cells outside the domain count in no sum, and in no average."""
    weight = function(inside[None].double()).clamp(min=1e-3) if averages else inside.new_ones(())
    return lambda x: function(torch.where(inside.to(x.device), x, 0)) / weight.to(x)


def bind(
    operator: Operator | None, layout: Layout, like: Tensor, space: Space | None = None
) -> Forward:
    """`like` is a field that the operator must accept, and NaN outside the domain.

    A user's function gets such fields: tensors, or else NumPy arrays.
    """
    inside = like.isfinite()
    if operator is None or isinstance(operator, BuiltIn):
        function = operator.bind(layout, like.shape[1:]) if operator else layout.to_file
        if isinstance(operator, Points) and space:
            points = torch.from_numpy(operator.located(layout))
            function = lambda x: space.at(x, points).mT.squeeze(2)  # noqa: E731
        elif operator and not inside.all():
            function = _within(function, inside, not isinstance(operator, Matrix))
        return Forward(function, name_of(operator), linear=True, differentiable=True)
    require(callable(operator), f"`operator` is {operator!r}; it must be a function of one field")

    def each(convert: Callable[[Tensor], Any]) -> Forward:
        def function(fields: Tensor) -> Tensor:
            masked = layout.to_file(torch.where(inside.to(fields.device), fields, torch.nan))
            found = [operator(convert(field.clone())) for field in masked]
            found = [x if isinstance(x, Tensor) else torch.tensor(np.array(x)) for x in found]
            require(not found[0].is_complex(), f"the operator {name_of(operator)} must be real")
            return torch.stack(found).to(fields)

        return Forward(function, name_of(operator))

    followed, errors = each(lambda x: x), []
    with torch.enable_grad():
        for forward in followed, each(lambda x: x.numpy(force=True)), each(Tensor.detach):
            try:
                values = forward(like[None].detach().requires_grad_())
            except FdmError as error:
                errors.append(str(error))
            else:
                if forward is not followed or values.requires_grad:
                    return replace(forward, differentiable=values.requires_grad)
    raise FdmError("; and given a NumPy array, ".join(dict.fromkeys(errors[-2:][::-1])))


def examine(forward: Forward, x: Tensor, y: Tensor) -> Forward:
    """x and y are two samples of the prior."""
    if forward.linear:
        return forward
    if forward.differentiable and not _gradient_is_right(forward, x, y):
        forward = replace(forward, differentiable=False)
    if not _is_affine(forward, x, y):
        return forward
    return replace(forward, linear=True) if forward.differentiable else _tabulated(forward, x, y)


def _gradient_is_right(forward: Forward, x: Tensor, y: Tensor) -> bool:
    """Part of the function may be hidden from autograd, or flat almost everywhere."""
    difference = forward(torch.stack([x.lerp(y, 3 * STEP), x.lerp(y, STEP)])).diff(dim=0)
    with torch.enable_grad():
        middle = x.lerp(y, 2 * STEP)[None].requires_grad_()
        try:
            (gradient,) = torch.autograd.grad(forward(middle), middle, difference)
        except RuntimeError:
            return False
    expected, found = difference.square().sum(), (gradient * (x - y)).sum() * 2 * STEP
    return bool(abs(found - expected) < SLOPE_ERROR * expected)


def _is_affine(forward: Forward, x: Tensor, y: Tensor) -> bool:
    """First between the samples, which any solver accepts; then far outside them."""
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    far = x + 30 * (x - y).abs().max() * noise
    for other in y, far, -far:
        try:
            a, b, mixed = forward(torch.stack([x, other, x.lerp(other, 0.3)]))
        except FdmError:
            return False
        if (mixed - a.lerp(b, 0.3)).norm() > LINEAR_ERROR * (b - a).norm():
            return False
    return True


def _tabulated(forward: Forward, x: Tensor, y: Tensor) -> Forward:
    """A linear black box as its matrix, unless that is too large."""
    centre, step = forward(x[None]), float((x - y).std())
    if x.numel() > MAX_CELLS or x.numel() * centre.numel() > DENSE_ENTRIES:
        return forward
    units = (torch.arange(x.numel(), device=x.device) == cell for cell in range(x.numel()))
    rows = [forward(x + step * unit.view(1, *x.shape).to(x)) - centre for unit in units]
    matrix = torch.cat(rows).reshape(x.numel(), -1) / step

    def function(fields: Tensor) -> Tensor:
        return centre + ((fields - x).flatten(1) @ matrix).view(len(fields), *centre.shape[1:])

    return Forward(function, forward.name, linear=True, differentiable=True)
