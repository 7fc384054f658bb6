"""OpenBLAS and oneDNN in one process with PyTorch's own copies."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
import numpy as np

a, b = np.random.default_rng(0).integers(-8, 9, (2, 200, 200))
exact = a @ b
a, b = a.astype(np.float32), b.astype(np.float32)

def ours():
    import narrowcast as nc
    assert (nc.matmul(a, b, a_format="bf16", b_format="bf16") == exact).all()

def theirs():
    import torch
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    assert ((x @ y).numpy() == exact).all()
    by_onednn = torch.nn.functional.linear(x.to_mkldnn(), y.T.contiguous().to_mkldnn())
    assert (by_onednn.to_dense().numpy() == exact).all()

for step in 2 * sys.argv[1:]:
    globals()[step]()
"""


@pytest.fixture(scope="module")
def devices():
    command = [sys.executable, "-m", "narrowcast", "devices"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("order", ["ours theirs", "theirs ours"])
@pytest.mark.parametrize("provider", ["openblas", "onednn"])
def test_either_may_load_first(devices, provider, order):
    if provider not in devices:
        pytest.skip(f"the build found no {provider}")
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, *order.split()],
        env={**os.environ, "NARROWCAST_KERNEL": provider, "NARROWCAST_TUNE": "off"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
