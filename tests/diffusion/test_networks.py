import torch
from hypothesis import given
from hypothesis import strategies as st

from fdm.networks import Shape
from fdm.networks.unet import Conv, Conv1d, channels_last


@given(*[st.integers(1, 4)] * 4, st.integers(0, 1), st.integers(4, 9), st.booleans())
def test_curves_are_convolved_as_torch_does(inputs, outputs, kernel, stride, padding, size, last):
    torch.manual_seed(0)
    ours = Conv1d(inputs, outputs, kernel, stride, padding)
    theirs = torch.nn.Conv1d(inputs, outputs, kernel, stride, padding)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, inputs, size)
    found = [layer(channels_last(x) if last else x) for layer in (ours, theirs)]
    torch.testing.assert_close(*found)
    sum(found).square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=3))
def test_only_periodic_axes_wrap_around(axes):
    torch.manual_seed(0)
    grid, periodic = zip(*axes, strict=True)
    ours = Conv(2, 3, Shape(inputs=2, outputs=3, grid=grid, periodic=periodic))
    x, margins = torch.randn(2, 2, *grid), [int(one) for one in periodic[::-1] for _ in "ab"]
    torch.testing.assert_close(ours(x), ours.conv(torch.nn.functional.pad(x, margins, "circular")))
