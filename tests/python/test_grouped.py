from itertools import pairwise

import numpy as np
import pytest
import torch

import narrowcast as nc

ENDS = [5, 5, 45, 46, 80]
GROUPS = [slice(begin, end) for begin, end in pairwise([0, *ENDS])]


def rounded_product(a, b, format):
    return nc.quantize(a, format).double() @ nc.quantize(b, format, axis=0).double()


def operands():
    torch.manual_seed(0)
    return (
        torch.randn(80, 40, requires_grad=True),
        torch.randn(5, 40, 24, requires_grad=True),
        torch.tensor(ENDS),
    )


@pytest.mark.parametrize("format", ["fp32", "bf16", "fp8", "mxfp8", "nvfp4"])
def test_all_three_products_match_a_loop_over_the_groups(format):
    a, b, offsets = operands()
    dd = torch.randn(80, 24)
    d = nc.grouped_matmul(a, b, offsets, a_format=format, b_format=format)
    d.backward(dd)
    with torch.no_grad():
        for g, rows in enumerate(GROUPS):
            for got, left, right in (
                (d[rows], a[rows], b[g]),
                (a.grad[rows], dd[rows], b[g].T),
                (b.grad[g], a[rows].T, dd[rows]),
            ):
                torch.testing.assert_close(got, rounded_product(left, right, format).float())


def test_groups_may_divide_k():
    a, _, offsets = operands()
    b = torch.randn(80, 7, requires_grad=True)
    dd = torch.randn(5, 40, 7)
    d = nc.grouped_matmul(a.T, b, offsets)
    expected = torch.stack([a[rows].T @ b[rows] for rows in GROUPS])
    torch.testing.assert_close(d, expected)
    torch.testing.assert_close(
        torch.autograd.grad(d, (a, b), dd), torch.autograd.grad(expected, (a, b), dd)
    )


def test_numpy_and_encoded_experts_give_the_same():
    a, b, offsets = (x.detach() for x in operands())
    expected = nc.grouped_matmul(a, b, offsets, b_format="mxfp4")
    plain = nc.grouped_matmul(a.numpy(), b.numpy(), np.array(ENDS), b_format="mxfp4")
    torch.testing.assert_close(torch.from_numpy(plain), expected)
    encoded = nc.encode(b, "mxfp4", axis=1)
    d = nc.grouped_matmul(a.requires_grad_(), encoded, offsets)
    torch.testing.assert_close(d, expected)
    d.sum().backward()
    torch.testing.assert_close(a.grad[0], nc.decode(encoded)[0].sum(1))


def test_compiled_gives_the_same_bits():
    a, b, offsets = operands()

    def layer(a, b, offsets):
        return nc.grouped_matmul(a, b, offsets, "mxfp8", "mxfp8")

    results = []
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        d = run(a, b, offsets)
        results.append((d, *torch.autograd.grad(d, (a, b), d.detach())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("offsets", "error"),
    [
        ([5, 4, 45, 46, 80], ValueError),
        ([5, 5, 45, 46, 79], ValueError),
        ([5, 5, 45, 46, 2**32 + 80], ValueError),
        ([5, 80], ValueError),
        ([ENDS], ValueError),
        ([5.0, 5, 45, 46, 80], TypeError),
    ],
)
def test_bad_offsets_are_named(offsets, error):
    a, b, _ = operands()
    with pytest.raises(error, match="offsets"):
        nc.grouped_matmul(a, b, torch.tensor(offsets))
