"""Quantizer, Optimizer and Report."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import narrowcast.torch as nct
import plain_recipes
from support import assert_same_bits


def test_a_quantizer_has_a_format_each_way():
    x, dy = torch.randn(100, requires_grad=True), torch.randn(100)
    for forward, expected in (("e4m3fn", plain_recipes.e4m3(x.detach())), (None, x)):
        y = nct.Quantizer(forward, "e5m2")(x)
        assert_same_bits(y, expected)
        assert_same_bits(torch.autograd.grad(y, x, dy)[0], plain_recipes.e5m2(dy))


def test_a_quantizers_directions_do_not_share_random_bits():
    x = torch.full((200,), 1.25, requires_grad=True)
    y = nct.Quantizer(
        "e2m1", "e2m1", forward_rounding="stochastic", backward_rounding="stochastic"
    )(x)
    y.backward(x.detach())
    assert set(x.grad.tolist()) == {1, 1.5}
    assert not torch.equal(x.grad, y)


def steps(optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        sum((p**3).sum() for p in optimizer.param_groups[0]["params"]).backward()
        optimizer.step()


def adam(dtype=torch.float32, **options):
    weight = nn.Parameter(torch.linspace(-1, 1, 300, dtype=dtype))
    return weight, nct.Optimizer(torch.optim.AdamW([weight], lr=0.01), **options)


def test_weights_and_moments_follow_a_plain_rendering():
    moments = {"exp_avg": "e5m2", "exp_avg_sq": "bf16"}
    weight, optimizer = adam(weights="fp16", moments=moments, rounding="nearest")
    plain_weight = nn.Parameter(weight.detach().clone())
    plain = torch.optim.AdamW([plain_weight], lr=0.01)
    for _ in range(4):
        steps(optimizer, 1)
        steps(plain, 1)
        state = plain.state[plain_weight]
        plain_weight.data = plain_weight.data.half().float()
        state["exp_avg"] = plain_recipes.e5m2(state["exp_avg"])
        state["exp_avg_sq"] = state["exp_avg_sq"].bfloat16().float()
    assert_same_bits(weight, plain_weight)
    for key, value in state.items():
        assert_same_bits(optimizer.state[weight][key], value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rounding", "expected"), [("stochastic", 0.99), ("nearest", 1)])
def test_updates_below_half_a_step_add_up_only_stochastically(dtype, rounding, expected):
    weight = nn.Parameter(torch.ones(4000, dtype=dtype))
    optimizer = nct.Optimizer(torch.optim.SGD([weight], lr=1e-4), "bf16", rounding=rounding)
    for _ in range(100):
        optimizer.zero_grad()
        optimizer.step(lambda: weight.sum().backward())
    assert weight.dtype == weight.grad.dtype == dtype
    assert_same_bits(weight, weight.bfloat16())
    assert weight.double().mean().item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_copied_or_pickled_run_continues_bit_for_bit(dtype):
    formats = {"weights": "mxfp8", "moments": "bf16"}
    weight, optimizer = adam(dtype, **formats)
    steps(optimizer, 3)
    resumed_weight, resumed = adam(dtype, **formats)
    resumed_weight.data.copy_(weight)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    others = [resumed, copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    steps(optimizer, 3)
    assert optimizer.state[weight]["exp_avg"].dtype == dtype
    for other in others:
        steps(other, 3)
        assert_same_bits(other.param_groups[0]["params"][0], weight)


def test_the_optimizer_obeys_manual_seed():
    def trained(seed):
        torch.manual_seed(seed)
        weight, optimizer = adam(weights="e4m3fn")
        steps(optimizer, 2)
        return weight

    assert torch.equal(trained(1), trained(1))
    assert not torch.equal(trained(1), trained(2))


def test_schedulers_and_hooks_reach_the_inner_optimizer():
    _, optimizer = adam(weights="bf16")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    calls = []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    optimizer.load_state_dict(optimizer.state_dict())
    steps(optimizer, 1)
    scheduler.step()
    assert optimizer.optim.param_groups[0]["lr"] == 0.005
    assert calls == ["save", "step"]


def test_a_misspelt_moment_is_refused():
    _, optimizer = adam(moments={"exp_average": "bf16"})
    with pytest.raises(ValueError, match=r"moments names.*exp_average.*exp_avg"):
        steps(optimizer, 1)


def test_the_report_counts_underflow_and_saturation():
    layer = nct.convert(nn.Linear(4, 2), "version: 1\ndefault: e2m1\n")
    nn.init.ones_(layer.weight)
    x = torch.tensor([[[0, 0.125, 6, -8]]], requires_grad=True)
    with nct.Report(layer) as report:
        layer(x).mul_(0.125).backward(torch.tensor([[[1, 8.0]]]))
    layer(100 * x).sum().backward()  # after the block, and so unseen
    rows = {(r.gemm, r.tensor): (r.snr_db, r.underflow, r.saturation) for r in report.rows}
    activation = pytest.approx((10 * math.log10((100 + 1 / 64) / (4 + 1 / 64)), 1 / 3, 1 / 4))
    gradient = pytest.approx((10 * math.log10(65), 1 / 2, 0))
    assert rows == {
        ("forward", "activation"): activation,
        ("forward", "weight"): (math.inf, 0, 0),
        ("input_gradient", "gradient"): gradient,
        ("input_gradient", "weight"): (math.inf, 0, 0),
        ("weight_gradient", "gradient"): gradient,
        ("weight_gradient", "activation"): activation,
    }
    assert str(report).splitlines()[1].split()[-3:] == ["14.0", "33.33%", "25.00%"]


def test_the_report_points_at_the_layer_with_an_outlier():
    model = nct.convert(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), "fp8")
    model[1].weight.data[0, 0] = 1e6
    with torch.no_grad(), nct.Report(model) as report:
        model(torch.randn(16, 64))
    assert [(r.layer, r.tensor) for r in report.rows if r.underflow > 0.9] == [("1", "weight")]
    assert [r.saturation for r in report.rows] == [0] * 4


def test_a_report_changes_nothing():
    model, x = nct.convert(nn.Linear(32, 32), "nvfp4"), torch.randn(32, 32)

    def gradient():
        torch.manual_seed(1)
        return [torch.autograd.grad(model(x).square().sum(), model.weight)[0] for _ in range(2)][1]

    with nct.Report(model) as report:
        watched = gradient()
    assert_same_bits(watched, gradient())
    assert [15 < row.snr_db < 25 for row in report.rows] == [True] * 4
