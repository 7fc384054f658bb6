import os
import subprocess
import sys
import textwrap

import numpy as np
import torch


def as_float64(x):
    if isinstance(x, torch.Tensor):
        return x.detach().double().numpy()
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def assert_same_bits(actual, expected):
    """Tells -0 from 0, and takes all NaNs as one."""
    actual, expected = as_float64(actual), as_float64(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[numbers], np.signbit(expected)[numbers])


def from_hex(words):
    bits = np.array([int(word, 16) for word in words.split()], np.uint32)
    return torch.from_numpy(bits.view(np.float32))


def python(*arguments, cwd=None, status=0, **variables):
    """Runs a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_program(text, **variables):
    return python("-c", textwrap.dedent(text), **variables)
