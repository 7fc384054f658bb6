"""QPyTorch's interface and conventions."""

import csv
from pathlib import Path

import pytest
import torch
from torch import nn

from narrowcast.qtorch import BlockFloatingPoint, FixedPoint, FloatingPoint
from narrowcast.qtorch.auto_low import lower, sequential_lower
from narrowcast.qtorch.optim import OptimLP
from narrowcast.qtorch.quant import (
    Quantizer,
    block_quantize,
    fixed_point_quantize,
    float_quantize,
    quantizer,
)
from support import assert_same_bits, from_hex, python, run_program

NEAREST = {"forward_rounding": "nearest", "backward_rounding": "nearest"}


def test_recorded_outputs_match_bit_for_bit():
    # Outputs of QPyTorch f58bba7 on the CPU, for inputs outside its bugs.
    with open(Path(__file__).parent / "data" / "qtorch_nearest.csv") as file:
        rows = list(csv.DictReader(file))
    functions = {
        "float": (float_quantize, ["exp", "man"]),
        "fixed": (fixed_point_quantize, ["wl", "fl", "clamp", "symmetric"]),
        "block": (block_quantize, ["wl", "dim"]),
    }
    wrong = []
    for row in rows:
        function, keys = functions[row["kind"]]
        x = from_hex(row["input"]).view([int(size) for size in row["shape"].split()] or [1])
        y = function(x, *(int(row[key]) for key in keys), rounding="nearest")
        if not torch.equal(
            y.flatten().view(torch.int32), from_hex(row["output"]).view(torch.int32)
        ):
            wrong.append((row, y))
    assert len(rows) == 4545
    assert wrong == []


def test_ties():
    x = torch.tensor([1, 0.375, -0.375, 0.125])
    assert block_quantize(x, 4, rounding="nearest").tolist() == [1, 0.5, -0.25, 0.25]
    assert fixed_point_quantize(x, 4, 2, rounding="nearest").tolist() == [1, 0.5, -0.5, 0]
    assert float_quantize(torch.tensor([1.0625, -1.0625]), 4, 3, "nearest").tolist() == [
        1.125,
        -1.125,
    ]


def test_dim_minus_two_is_the_second_last_axis_and_inf_spoils_its_block():
    x = torch.tensor([[1, 0.3], [torch.inf, 1], [64, 19]])
    expected = [[1, 0.25], [torch.nan, torch.nan], [64, 16]]
    assert_same_bits(block_quantize(x, 4, -2, "nearest"), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: float_quantize(x, 4, 2),
        lambda x: fixed_point_quantize(x, 8, 2),
        lambda x: block_quantize(x, 4),
    ],
)
def test_plain_functions_are_stochastic_contiguous_and_without_gradient(function):
    y = function(torch.full((200, 200), 1.3, requires_grad=True).T)
    assert y.is_contiguous()
    assert not y.requires_grad
    assert y.unique().tolist() == [1.25, 1.5]
    assert y.mean().item() == pytest.approx(1.3, abs=0.0025)  # five standard deviations


def test_random_bits_do_not_depend_on_the_layout():
    x, state = torch.randn(9, 7).T, torch.get_rng_state()
    strided = block_quantize(x, 4, 0)
    torch.set_rng_state(state)
    assert_same_bits(block_quantize(x.contiguous(), 4, 0), strided)


def test_a_quantizer_reads_its_number_at_each_call():
    number, x = FixedPoint(8, 1), torch.tensor([0.3], requires_grad=True)
    module = Quantizer(number, number, **NEAREST).eval()
    assert module(x) == 0.5
    number.fl = 2
    module(x).backward(torch.tensor([0.8]))
    assert (module(x), x.grad) == (0.25, 0.75)
    assert quantizer()(x) is x


@pytest.mark.parametrize(("symmetric", "lowest"), [(False, 1), (True, 0)])
def test_the_gradient_is_hooked_then_rounded_then_masked(symmetric, lowest):
    x = torch.tensor([-2.2, -2.1, 0, 1.8, 1.9], requires_grad=True)
    forward, backward = FixedPoint(4, 2, symmetric=symmetric), FixedPoint(8, 1)
    hooks = [lambda g: g + 0.1, lambda g: g * 4]
    y = quantizer(forward, backward, "nearest", "nearest", True, hooks)(x)
    y.backward(torch.full((5,), 0.2))
    assert x.grad.tolist() == [0, lowest, 1, 1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda: FixedPoint(8, 0),
        lambda: FloatingPoint(9, 3),
        lambda: FloatingPoint(5, 0),
        lambda: BlockFloatingPoint(8, -2),
        lambda: quantizer("e4m3fn"),
        lambda: quantizer(forward_rounding="up"),
        lambda: quantizer(FixedPoint(8, 4, clamp=False), clamping_grad_zero=True),
        lambda: float_quantize(torch.ones(1), 4, 3, "up"),
        lambda: lower(nn.ReLU(), ["attention"]),
        lambda: OptimLP(torch.optim.RMSprop([nn.Parameter(torch.ones(1))])),
    ],
)
def test_errors_are_assertion_errors(call):
    with pytest.raises(AssertionError):
        call()


def test_only_fixed_point_can_zero_clamped_gradients():
    with pytest.raises(ValueError, match="clamping_grad_zero"):
        quantizer(FloatingPoint(4, 3), clamping_grad_zero=True)


def test_optimlp_follows_qpytorchs_order():
    def fixed(fl):
        return quantizer(FixedPoint(16, fl), **NEAREST)

    weight, idle = nn.Parameter(torch.tensor([1.0])), nn.Parameter(torch.tensor([0.3]))
    inner = torch.optim.SGD([weight, idle], lr=0.1, momentum=0.3)
    optimizer = OptimLP(inner, fixed(1), 2, fixed(2), fixed(1), fixed(4))
    seen = []
    for _ in range(2):
        weight.grad = torch.tensor([0.6])
        optimizer.step()
        tensors = weight.grad, optimizer.weight_acc[weight], weight
        seen.append([t.item() for t in (*tensors, inner.state[weight]["momentum_buffer"])])
    # Second step: the momentum is 0.3 + 1.25, and 0.875 - 0.155 rounds to 12/16.
    assert seen == [[1.25, 0.875, 1, 1], [1.25, 0.75, 1, 1.5]]
    assert idle == 0.5


def test_weights_loaded_after_the_optimiser_was_made_are_kept():
    layer = nn.Linear(1, 1, bias=False)
    optimizer = OptimLP(torch.optim.SGD(layer.parameters()), acc_quant=quantizer())
    layer.load_state_dict({"weight": torch.tensor([[7.0]])})
    optimizer.step()
    assert layer.weight == 7


def test_lowering_rounds_the_outputs_of_exactly_the_listed_classes():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU()), torch.randn(3, 4)
    expected = model[1]((model[0](x) * 4).round() / 4)
    options = (["linear", "activation"], FixedPoint(8, 2), None, "nearest")
    copied = sequential_lower(model, *options)
    assert list(copied.state_dict()) == ["0.0.weight", "0.0.bias"]
    assert not torch.equal(model(x), expected)
    assert lower(model, *options) is None
    assert torch.equal(model(x), expected)
    assert torch.equal(copied(x), expected)


PROGRAM = """
import subprocess, sys
import neighbour, qtorch.number, torch
from qtorch import FloatingPoint
from qtorch.auto_low import *
from qtorch.optim.optim_low import OptimLP
from qtorch.quant import *
from qtorch.quant.quant_function import float_quantize

assert __name__ == "__main__" and qtorch.number.FloatingPoint is FloatingPoint
print(sys.argv[1:], Quantizer(FloatingPoint(4, 3))(torch.tensor(1e3)).item(), flush=True)
if "child" in sys.argv:
    subprocess.run([sys.executable, "-c", "import qtorch.quant as q; print(q.__name__)"])
sys.exit(3)
"""


def test_an_unchanged_program_runs(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)
    done = python("-m", "narrowcast.qtorch", tmp_path / "program.py", "child", "-h", status=3)
    assert done.stdout.splitlines() == ["['child', '-h'] 480.0", "narrowcast.qtorch.quant"]
    done = python("-m", "narrowcast.qtorch", "-m", "program", "-m", cwd=tmp_path, status=3)
    assert done.stdout == "['-m'] 480.0\n"
    assert "absent.py" in python("-m", "narrowcast.qtorch", "absent.py", status=2).stderr


def test_install_refuses_to_mix_with_an_imported_qpytorch():
    run_program("""
        import sys, types, pytest, narrowcast.qtorch
        sys.modules["qtorch"] = types.ModuleType("qtorch")
        with pytest.raises(RuntimeError, match="already imported"):
            narrowcast.qtorch.install()
    """)
