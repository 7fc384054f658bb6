import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from support import assert_same_bits, run_program


def mxfp8_by_pytorch(x, axis):
    blocks = []
    for block in x.double().split(32, axis):
        scale = torch.exp2(block.abs().amax(axis, keepdim=True).frexp().exponent - 9.0)
        blocks.append((block / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale)
    return torch.cat(blocks, axis)


@given(data=st.data(), rank=st.integers(1, 11))
def test_any_shape_strides_and_axis(data, rank):
    axis = data.draw(st.integers(-rank, rank - 1))
    shape = data.draw(st.lists(st.integers(1, 2), min_size=rank, max_size=rank))
    shape[axis] = data.draw(st.sampled_from([1, 7, 40, 64]))
    order = data.draw(st.permutations(range(rank)))
    stored = torch.randn([shape[i] for i in order] + [2])[..., 1]
    x = stored.permute(np.argsort(order).tolist())
    expected = mxfp8_by_pytorch(x, axis)
    assert_same_bits(nc.quantize(x, "mxfp8", axis=axis), expected)
    assert_same_bits(nc.quantize(x.numpy(), "mxfp8", axis=axis), expected)
    assert_same_bits(nc.decode(nc.encode(x, "mxfp8", axis=axis)), expected)
    noisy = [nc.quantize(v, "mxfp4", "stochastic", axis, seed=1) for v in (x, x.contiguous())]
    assert_same_bits(*noisy)


def test_numpy_layouts_that_pytorch_lacks():
    x = np.random.default_rng(0).standard_normal((6, 40)).astype(np.float32)
    record = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    record["value"] = x
    frozen = np.frombuffer(x.tobytes(), np.float32)
    for view in (x[::-1, ::-1], np.broadcast_to(x[0], (3, 40)), record["value"], frozen):
        expected = mxfp8_by_pytorch(torch.tensor(view.copy()), -1)
        assert_same_bits(nc.quantize(view, "mxfp8"), expected)


def test_a_lazily_negated_view():
    x = torch.tensor([1 + 1.0625j, 1 - 3j]).conj().imag
    assert nc.quantize(x, "e4m3fn").tolist() == [-1, 3]
    assert nc.quantize(torch.ones(2), "e4m3fn", out=x).tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 5)])
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_scalars_and_empty_arrays(ones, shape):
    x = ones(shape)
    assert_same_bits(nc.quantize(x, "mxfp4"), x)
    assert_same_bits(nc.decode(nc.encode(x, "mxfp4")), x)


@pytest.mark.parametrize(
    "x",
    [np.array([1.0625, 465], t) for t in (np.float16, np.float32, np.float64, ml_dtypes.bfloat16)]
    + [
        torch.tensor([1.0625, 465], dtype=t)
        for t in (torch.float16, torch.float32, torch.float64, torch.bfloat16)
    ],
    ids=lambda x: str(x.dtype),
)
def test_the_result_is_of_the_inputs_kind(x):
    y = nc.quantize(x, "e4m3fn")
    assert (type(y), y.dtype) == (type(x), x.dtype)
    assert_same_bits(y, [1, 448])


def test_dtype_asks_for_a_wider_result():
    x = np.array([65504], np.float16)
    assert nc.quantize(x, "bf16") == 65504
    assert nc.quantize(x, "bf16", dtype=np.float32) == 65536


def test_out_may_be_the_input_or_lie_between_its_elements():
    both = torch.randn(5, 80)
    expected = mxfp8_by_pytorch(both[:, :40], -1)
    out = both[:, 40:]
    assert nc.quantize(both[:, :40], "mxfp8", out=out) is out
    nc.quantize(both[:, :40], "mxfp8", out=both[:, :40])
    assert_same_bits(both, expected.repeat(1, 2))


def test_autograd_notices_a_write_to_out():
    saved = torch.randn(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    nc.quantize(saved, "e2m1", out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_gradient_passes_straight_through():
    x, dy = torch.randn(50, requires_grad=True), torch.randn(50)
    nc.quantize(x, "e2m1").backward(dy)
    assert_same_bits(x.grad, dy)


@pytest.mark.parametrize(
    ("full", "set_seed"), [(torch.full, torch.manual_seed), (np.full, np.random.seed)]
)
def test_stochastic_rounding_obeys_the_librarys_seed(full, set_seed):
    x = full((40_000,), 1.125)
    set_seed(3)
    first, second = (nc.quantize(x, "e2m1", "stochastic") for _ in range(2))
    set_seed(3)
    assert_same_bits(nc.quantize(x, "e2m1", "stochastic"), first)
    assert (first != second).any()
    assert abs(float(first.mean()) - 1.125) < 0.005  # 4.6 standard deviations


def test_a_given_seed_means_the_same_in_both_libraries_and_draws_nothing():
    x = torch.randn(1000)
    state = torch.get_rng_state()
    y = nc.quantize(x, "e2m1", "stochastic", seed=2**64 - 1)
    assert_same_bits(nc.quantize(x.numpy(), "e2m1", "stochastic", seed=2**64 - 1), y)
    assert torch.equal(state, torch.get_rng_state())


def test_more_than_two_to_the_31_elements():
    # The expanded input takes no memory, unless it is copied; the codes take 1 GiB.
    run_program("""
        import resource, numpy as np, narrowcast as nc
        rows = 2**15 + 1
        column = np.ones((rows, 1), np.float32)
        column[-1] = -6
        codes = nc.encode(np.broadcast_to(column, (rows, 2**16)), "e2m1").codes
        assert codes.shape == (rows, 2**15)
        assert (codes[-1] == 0xFF).all() and codes[:-1].min() == codes[:-1].max() == 0x22
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 4 << 20
    """)


def test_other_threads_run_during_a_call():
    x = np.ones(1 << 24, np.float32)
    out = np.zeros_like(x)
    worker = threading.Thread(target=lambda: [nc.quantize(x, "e4m3fn", out=out) for _ in range(9)])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the worker keeps the GIL unless it lets go
    try:
        worker.start()
        ran_meanwhile = worker.is_alive()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile
    assert out.all()
