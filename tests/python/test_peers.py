"""Agreement with gfloat, ml_dtypes and PyTorch's casts."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch
from gfloat import formats
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from support import assert_same_bits

MODES = {
    "nearest": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}
ELEMENTS = {
    "bf16": formats.format_info_bfloat16,
    "fp16": formats.format_info_binary16,
    "e4m3fn": formats.format_info_ocp_e4m3,
    "e5m2": formats.format_info_ocp_e5m2,
    "e3m2": formats.format_info_ocp_e3m2,
    "e2m3": formats.format_info_ocp_e2m3,
    "e2m1": formats.format_info_ocp_e2m1,
}
BLOCKS = {
    "mxfp8": formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": formats.format_info_mxfp8_e5m2,
    "mxfp6_e3m2": formats.format_info_mxfp6_e3m2,
    "mxfp6_e2m3": formats.format_info_mxfp6_e2m3,
    "mxfp4": formats.format_info_mxfp4_e2m1,
    # gfloat uses the code -128, which OCP leaves optional and our mxint8 leaves out.
    "mxint8(symmetric=false)": formats.format_info_mxint8,
}
seeds = st.integers(0, 2**32 - 1)


def awkward_values(seed, low=-30, high=20, count=1500):
    """Short significands, which give exact values and ties, and their float32 neighbours."""
    rng = np.random.default_rng(seed)
    steps = 2.0 ** rng.integers(1, 13, count)
    significands = 1 + np.floor(rng.random(count) * steps) / steps
    x = np.ldexp(significands * rng.choice([-1, 1], count), rng.integers(low, high, count))
    x = x.astype(np.float32)
    return np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, 2 * x)])


def with_specials(x):
    return np.concatenate([x, np.array([0.0, -0.0, np.inf, -np.inf, np.nan], x.dtype)])


def by_gfloat(info, x, rounding):
    saturates = info.domain == gfloat.Domain.Finite
    return gfloat.round_ndarray(info, x.astype(np.float64), MODES[rounding], sat=saturates)


@pytest.mark.parametrize("format", ELEMENTS)
@given(seed=seeds, rounding=st.sampled_from(list(MODES)), wide=st.booleans())
def test_named_formats_match_gfloat(format, seed, rounding, wide):
    x = with_specials(awkward_values(seed))
    if wide:
        x = np.nextafter(x.astype(np.float64), 2 * x)
    assert_same_bits(nc.quantize(x, format, rounding), by_gfloat(ELEMENTS[format], x, rounding))


@given(
    seed=seeds,
    e=st.integers(2, 7),
    m=st.integers(1, 14),
    shift=st.integers(-3, 3),
    specials=st.sampled_from(["ieee", "fn", "fnuz", "none"]),
    rounding=st.sampled_from(list(MODES)),
)
def test_formats_from_scratch_match_gfloat(seed, e, m, shift, specials, rounding):
    bias = 2 ** (e - 1) + shift
    info = gfloat.FormatInfo(
        "scratch",
        1 + e + m,
        m + 1,
        bias=bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if specials == "ieee" else gfloat.Domain.Finite,
        has_nz=specials != "fnuz",
        num_high_nans={"ieee": 2**m - 1, "fn": 1}.get(specials, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )
    x = with_specials(awkward_values(seed, -bias - m - 2, 2**e - bias + 2))
    ours = nc.quantize(x, f"float(e={e},m={m},bias={bias},specials={specials})", rounding)
    assert_same_bits(ours, by_gfloat(info, x, rounding))


@pytest.mark.parametrize("format", BLOCKS)
@given(seed=seeds, rounding=st.sampled_from(list(MODES)), top=st.integers(-100, 100))
def test_mx_matches_gfloat(format, seed, rounding, top):
    x = awkward_values(seed, top - 8, top, count=24)  # two blocks and a short one
    expected = [
        gfloat.quantize_block(BLOCKS[format], block, gfloat.compute_scale_amax, MODES[rounding])
        for block in np.split(x.astype(np.float64), [32, 64])
    ]
    assert_same_bits(nc.quantize(x, format, rounding), np.concatenate(expected))


@given(seed=seeds)
def test_stochastic_rounding_picks_one_of_gfloats_neighbours(seed):
    x = awkward_values(seed, -12, 10)
    y = nc.quantize(x, "e4m3fn", "stochastic", seed=seed)
    below, above = (by_gfloat(ELEMENTS["e4m3fn"], x, way) for way in ("down", "up"))
    assert np.all((y == below) | (y == above))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("bf16", ml_dtypes.bfloat16),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("float(e=4,m=3)", ml_dtypes.float8_e4m3),
        # ml_dtypes overflows to NaN where we saturate by default.
        ("e4m3fn(overflow=nan)", ml_dtypes.float8_e4m3fn),
        ("e4m3fnuz(overflow=nan)", ml_dtypes.float8_e4m3fnuz),
        ("e5m2fnuz(overflow=nan)", ml_dtypes.float8_e5m2fnuz),
        # It is wrong on NaN in these three, which it turns into -0; the test leaves NaN out.
        ("e3m2", ml_dtypes.float6_e3m2fn),
        ("e2m3", ml_dtypes.float6_e2m3fn),
        ("e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
@given(seed=seeds)
def test_casts_match_ml_dtypes(format, dtype, seed):
    x = with_specials(awkward_values(seed))[:-1]
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    assert_same_bits(nc.quantize(x, format), expected)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("bf16", torch.bfloat16),
        ("fp16", torch.float16),
        ("e4m3fn", torch.float8_e4m3fn),
        ("e5m2", torch.float8_e5m2),
        ("e4m3fnuz(overflow=nan)", torch.float8_e4m3fnuz),
        ("e5m2fnuz(overflow=nan)", torch.float8_e5m2fnuz),
    ],
)
@given(seed=seeds, source=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_casts_and_codes_match_pytorch(format, dtype, seed, source):
    x = torch.from_numpy(with_specials(awkward_values(seed))).to(source)
    # Older releases overflow e4m3fn to NaN, and newer ones saturate as we do.
    expected = (x.clamp(-448, 448) if format == "e4m3fn" else x).to(dtype).float()
    assert_same_bits(nc.quantize(x, format, dtype=torch.float32), expected)
    assert_same_bits(nc.encode(x, format).to_torch()[0].float(), expected)


def test_float64_is_rounded_once():
    # PyTorch and ml_dtypes have both been seen to round through float32 here, and give 1.0.
    assert nc.quantize(np.array([1.0625 + 2**-40]), "e4m3fn") == 1.125


def test_the_mx_exponent_comes_from_the_bits():
    # A logarithm in the input's own type, as microxcaling takes, gives 32.
    assert nc.quantize(torch.tensor([31.875], dtype=torch.bfloat16), "mxfp8") == 28
