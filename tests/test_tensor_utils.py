import random

import pytest
import torch
import torch.nn.functional as F
from opacus.utils import tensor_utils as opacus

from lightning_persample.tensor_utils import (
    calc_sample_norms,
    calc_sample_norms_one_layer,
    filter_dilated_rows,
    sum_over_all_but_batch_and_last_n,
    unfold2d,
    unfold3d,
)

LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last_3d),
    lambda x: x.transpose(0, 4).contiguous().transpose(0, 4),
    lambda x: x.repeat_interleave(2, dim=3)[:, :, :, ::2],
    lambda x: x[:1].expand_as(x),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_unfold3d_is_conv3d_and_equals_opacus(float64):
    rng = random.Random(0)

    def option(low, high):
        return rng.choice([rng.randint(low, high), tuple(rng.randint(low, high) for _ in range(3))])

    for _ in range(200):
        kernel, dilation, padding = option(1, 3), option(1, 3), rng.choice([option(0, 2), "same", "valid"])
        stride = 1 if padding == "same" else option(1, 3)
        x = rng.choice(LAYOUTS)(torch.randn(rng.randint(1, 3), 2, *(rng.randint(7, 9) for _ in range(3))))
        weight = torch.randn(2, 2, *((kernel,) * 3 if isinstance(kernel, int) else kernel))
        blocks = unfold3d(x, kernel, padding, stride, dilation)
        options = {"padding": padding, "stride": stride, "dilation": dilation}
        torch.testing.assert_close(weight.flatten(1) @ blocks, F.conv3d(x, weight, **options).flatten(2))
        assert torch.equal(blocks, opacus.unfold3d(x, kernel_size=kernel, **options))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_unfold2d_is_conv2d_in_any_layout_and_equals_opacus(float64):
    rng = random.Random(0)
    for _ in range(100):
        kernel, dilation, stride, margin = ((rng.randint(1, 3), rng.randint(1, 3)) for _ in range(4))
        padding = rng.choice([margin, (0, 0), "same", "valid"])
        options = {"padding": padding, "stride": (1, 1) if padding == "same" else stride, "dilation": dilation}
        x, weight = torch.randn(3, 2, rng.randint(7, 9), rng.randint(7, 9)), torch.randn(2, 2, *kernel)
        laid_out = rng.choice([x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT])
        blocks = unfold2d(laid_out, kernel_size=kernel, **options)
        torch.testing.assert_close(weight.flatten(1) @ blocks, F.conv2d(x, weight, **options).flatten(2))
        for view in x, x[:, 0], x[:, :, None]:
            ours, theirs = (unfold(view, kernel_size=kernel, **options) for unfold in (unfold2d, opacus.unfold2d))
            assert torch.equal(ours, theirs)
    assert unfold2d(torch.zeros(0, 4, 5, 6), 2).shape == (0, 16, 20)
    with pytest.raises(ValueError, match=r"got shape \(5, 6\)"):
        unfold2d(torch.zeros(5, 6), 2)


@pytest.mark.parametrize(("dilation", "spans", "kernel"), [((2, 1, 3), (5, 2, 4), (3, 2, 2)), ((2, 2), (3, 5), (2, 3))])
def test_filter_dilated_rows_equals_opacus(dilation, spans, kernel):
    windows = torch.randn(2, 3, 2, *spans)
    expected = opacus.filter_dilated_rows(windows, dilation, spans, kernel)
    assert torch.equal(filter_dilated_rows(windows, dilation, spans, kernel), expected)
    with pytest.raises(ValueError, match="not kernel_size"):
        filter_dilated_rows(windows, dilation, spans, spans)


@pytest.mark.parametrize("shape", [(3,), (3, 4), (1, 2, 5)])
def test_norms_of_one_layer_equal_opacus(shape):
    tensor = torch.randn(shape)
    torch.testing.assert_close(calc_sample_norms_one_layer(param=tensor), opacus.calc_sample_norms_one_layer(tensor))


def test_unfold3d_shapes_gradients_and_ownership(float64):
    assert unfold3d(torch.zeros(3, 4, 5, 6, 7), kernel_size=2).shape == (3, 32, 120)
    assert unfold3d(torch.zeros(0, 4, 5, 6, 7), 2, padding=1).shape == (0, 32, 336)
    x = torch.randn(1, 2, 3, 3, 3, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: unfold3d(x, 2, "same", dilation=(1, 2, 1)), x)
    assert unfold3d(x, 1).data_ptr() != x.data_ptr()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 0}, "kernel_size.*got 0"),
        ({"kernel_size": (2, 2)}, r"kernel_size.*got \(2, 2\)"),
        ({"kernel_size": 1.5}, "kernel_size.*got 1.5"),
        ({"kernel_size": 3, "dilation": 2}, r"spans \(5, 5, 5\).*\(4, 5, 6\)"),
        ({"kernel_size": 2, "padding": -1}, "padding.*got -1"),
        ({"kernel_size": 2, "padding": "full"}, "padding.*got 'full'"),
        ({"kernel_size": 2, "stride": (1, 0, 1)}, r"stride.*got \(1, 0, 1\)"),
    ],
)
def test_unfold3d_names_the_impossible_option(options, message):
    with pytest.raises(ValueError, match=message):
        unfold3d(torch.zeros(1, 1, 4, 5, 6), **options)


@pytest.mark.parametrize("flat", [True, False])
def test_sample_norms_equal_opacus_in_any_layout(flat):
    pairs = [("scalar", torch.randn(4)), ("bias", torch.randn(4, 3)), ("weight", torch.randn(4, 2, 3, 2, 2))]
    expected = opacus.calc_sample_norms(iter(pairs), flat=flat)
    torch.testing.assert_close(calc_sample_norms(iter(pairs), flat), expected)
    strided = [(name, tensor.transpose(0, -1).contiguous().transpose(0, -1)) for name, tensor in pairs]
    torch.testing.assert_close(calc_sample_norms(strided, flat=flat), expected)
    empty = calc_sample_norms([(name, tensor[:0]) for name, tensor in pairs], flat)
    assert [norm.shape for norm in empty] == [(0,)] * len(expected)


@pytest.mark.parametrize("n_dims", range(5))
def test_sum_keeps_the_batch_and_the_last_axes(n_dims):
    x = torch.randn(2, 2, 3, 4, 5).transpose(1, 3)
    result = sum_over_all_but_batch_and_last_n(x, n_dims)
    assert result.shape == (2, *x.shape[5 - n_dims :])
    torch.testing.assert_close(result, opacus.sum_over_all_but_batch_and_last_n(x, n_dims))
    assert sum_over_all_but_batch_and_last_n(x[:0], n_dims=n_dims).shape == (0, *result.shape[1:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unfold3d(torch.zeros(2, 3, 4, 5), 2), r"\(2, 3, 4, 5\)"),
        (lambda: sum_over_all_but_batch_and_last_n(torch.zeros(2, 3), 2), "n_dims.*got 2"),
        (lambda: sum_over_all_but_batch_and_last_n(torch.zeros(2, 3), -1), "n_dims.*got -1"),
        (lambda: calc_sample_norms([("a", torch.zeros(2, 3)), ("b", torch.zeros(1, 3))]), "'b' holds 1"),
        (lambda: calc_sample_norms([("a", torch.zeros(()))]), "'a' has shape"),
        (lambda: calc_sample_norms([]), "empty"),
    ],
)
def test_wrong_ranks_and_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
