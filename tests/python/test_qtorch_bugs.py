"""One test for each of QPyTorch's bugs, numbered as in docs/qtorch.md."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from narrowcast.qtorch import BlockFloatingPoint, FixedPoint, FloatingPoint, quant
from narrowcast.qtorch.auto_low import lower, sequential_lower
from narrowcast.qtorch.optim import OptimLP
from narrowcast.qtorch.quant import Quantizer, quantizer
from support import assert_same_bits, from_hex

floating = partial(quant.float_quantize, rounding="nearest")
fixed = partial(quant.fixed_point_quantize, rounding="nearest")
block = partial(quant.block_quantize, rounding="nearest")
tensor = torch.tensor
QUARTERS = (FixedPoint(8, 2), None, "nearest")


def quarters(x):
    return (x * 4).round() / 4


def test_b1_nan_stays_nan():
    for exp, man in ((4, 3), (8, 7)):
        assert floating(from_hex("7fc00000 7fffffff 7f800001"), exp, man).isnan().all()


def test_b2_a_full_mantissa_changes_nothing():
    x = tensor([1, 0, 0.3, -1e-40])
    assert_same_bits(floating(x, 8, 23), x)


def test_b3_values_just_under_a_tie_are_rounded_once():
    assert floating(from_hex("3a7fffff"), 4, 3) == 0
    assert block(from_hex("3f800000 3dffffff"), 4).tolist() == [1, 0]


def test_b4_fixed_point_sees_the_last_bit():
    assert fixed(from_hex("3f000001"), 8, 0) == 1
    assert_same_bits(fixed(from_hex("43000001"), 32, 16), from_hex("43000001"))


def test_b5_fixed_point_edges():
    assert_same_bits(fixed(tensor([-0.0, -1e-12]), 8, 4), [-0.0, -0.0])
    assert_same_bits(fixed(tensor([1e37]), 8, 8, clamp=False), tensor([1e37]))
    assert fixed(tensor([1e9]), 26, 1).item() == 16777215


@pytest.mark.parametrize("number", [FloatingPoint(4, 3), BlockFloatingPoint(5)])
def test_b6_stochastic_rounding_obeys_the_seed(number):
    x, rounder = torch.randn(500, requires_grad=True), Quantizer(number)
    state = torch.get_rng_state()
    y = rounder(x)
    torch.set_rng_state(state)
    checkpoint(lambda v: rounder(v).square(), x, use_reentrant=False).sum().backward()
    assert_same_bits(x.grad, 2 * y)


def test_b7_values_on_the_grid_never_move():
    for wl, value in ((16, 100.00390625), (24, 16384.00390625)):
        x = torch.full((50_000,), value)
        assert torch.equal(quant.fixed_point_quantize(x, wl, 8), x)


def test_b8_wide_or_huge_blocks():
    assert block(tensor([1, 0.3]), 23).tolist() == [1, round(0.3 * 2**21) / 2**21]
    assert block(tensor([1e38, 1]), 8).tolist() == [75 * 2.0**120, 0]


def test_b9_tiny_one_bit_and_empty_blocks():
    step = 2.0**-136
    assert block(tensor([1e-39, 3e-40]), 8).tolist() == [87 * step, 26 * step]
    with pytest.raises(AssertionError, match="wl is 1"):
        block(tensor([1, -1.9]), 1)
    assert block(torch.ones(0, 3), 8).shape == (0, 3)


def test_b10_meaningless_formats_are_refused():
    for function, sizes in ((floating, (0, 3)), (floating, (5, 24)), (fixed, (-1, -1))):
        with pytest.raises(ValueError, match="it must be from"):
            function(tensor([0.3]), *sizes)


def test_b11_each_gradient_option_works_alone():
    x = tensor([0.5, 100], requires_grad=True)
    masked = quantizer(FixedPoint(4, 2), clamping_grad_zero=True)
    hooked = quantizer(FixedPoint(4, 2), backward_hooks=[lambda g: 3 * g])
    assert torch.autograd.grad(masked(x).sum(), x)[0].tolist() == [1, 0]
    assert torch.autograd.grad(hooked(x).sum(), x)[0].tolist() == [3, 3]


def test_b12_closure_and_scaling_are_applied():
    weight = nn.Parameter(tensor([3.0]))

    def closure():
        loss = weight.sum()
        loss.backward()
        return loss

    assert OptimLP(torch.optim.SGD([weight], lr=0.25), grad_scaling=8).step(closure) == 3
    assert weight == 1


def test_b13_the_optimiser_saves_loads_grows_and_copies():
    def make():
        inner = torch.optim.Adam([nn.Parameter(torch.linspace(0, 1, 9))], lr=0.05)
        return OptimLP(inner, quantizer(*QUARTERS), acc_quant=quantizer())

    def step(optimizer):
        weight = optimizer.param_groups[0]["params"][0]
        weight.grad = weight.detach() - 0.4
        optimizer.step()
        return optimizer.weight_acc[weight]

    original, loaded = make(), make()
    step(original)
    loaded.param_groups[0]["params"][0].data.copy_(original.param_groups[0]["params"][0])
    loaded.load_state_dict(copy.deepcopy(original.state_dict()))
    copied = copy.deepcopy(original)
    expected = step(original)
    assert_same_bits(step(loaded), expected)
    assert_same_bits(step(copied), expected)

    loaded.param_groups[0]["lr"] = 7
    assert loaded.optim.param_groups[0]["lr"] == 7
    added = nn.Parameter(tensor([0.3]))
    original.add_param_group({"params": [added]})
    step(original)
    assert (added, original.weight_acc[added]) == (0.25, 0.3)


def test_b14_a_lowered_model_copies_and_takes_keywords():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    expected = quarters(layer(x))
    lower(layer, ["linear"], *QUARTERS)
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    nn.init.zeros_(layer.weight)
    assert all(torch.equal(other(input=x), expected) for other in copies)


def test_b15_sequential_lower_reaches_every_layer():
    shared = nn.Tanh()
    model = sequential_lower(nn.Sequential(shared, shared, nn.Sigmoid()), ["activation"], *QUARTERS)
    assert [type(layer[1]) for layer in model] == [Quantizer] * 3

    plain = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    encoder, x = (
        sequential_lower(plain, ["linear", "normalization"], *QUARTERS),
        torch.randn(2, 3, 16),
    )
    with torch.no_grad():
        y = encoder(x)
    assert torch.equal(y, quarters(y))


def test_b16_quantizers_compose_with_pytorch():
    class Mine(FixedPoint):
        pass

    module, x = Quantizer(*QUARTERS), torch.randn(3, 5, requires_grad=True)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    subclassed = Quantizer(Mine(8, 2), None, "nearest")
    for variant in (pickle.loads(pickle.dumps(module)), subclassed, torch.vmap(module), compiled):
        y = variant(x)
        assert torch.equal(y, quarters(x))
        assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()

    y = Quantizer(None, FixedPoint(8, 2), backward_rounding="nearest")(x).relu_()
    y.backward(torch.full_like(x, 0.3))
    assert torch.equal(x.grad, (x > 0) * 0.25)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_b17_other_types_and_autocast(dtype):
    x = torch.randn(50, dtype=dtype)
    assert fixed(x, 8, 2).dtype == dtype
    assert_same_bits(fixed(x, 8, 2), quarters(x))
    with torch.autocast("cpu", torch.bfloat16):
        y = nn.Linear(50, 4)(x.float())
        assert_same_bits(Quantizer(*QUARTERS)(y), quarters(y))


def test_a_compiled_quantizer_follows_a_changing_number():
    number, x = FixedPoint(8, 1), tensor([0.3, 100], requires_grad=True)
    rounder = quantizer(number, None, "nearest", "nearest", True, [lambda g: 3 * g])
    compiled = torch.compile(lambda v: rounder(v), fullgraph=True, backend="aot_eager")
    for number.fl, expected in ((1, 0.5), (2, 0.25), (4, 0.3125)):
        y = compiled(x)
        assert y[0] == expected
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 0]
