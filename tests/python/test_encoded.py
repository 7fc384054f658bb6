import copy
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import narrowcast as nc
from support import assert_same_bits

FORMATS = ["e4m3fn", "bf16", "e2m1", "fp8", "fp8(block=4x8)", "mxfp8", "mxfp6_e3m2", "mxfp4"]
FORMATS += ["mxint8", "nvfp4", "fixed(wl=5,fl=2)"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def unpacked(codes):
    data = codes.view(torch.uint8).long()
    return E2M1[torch.stack([data & 15, data >> 4], -1).flatten(-2)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("axis", [0, -1])
def test_decoding_gives_quantizes_bits(format, axis):
    x = torch.randn(37, 45)
    expected = nc.quantize(x, format, "stochastic", axis, seed=5)
    for source in (x, x.numpy()):
        encoded = nc.encode(source, format, "stochastic", axis, seed=5)
        assert type(encoded.codes) is type(nc.decode(encoded)) is type(source)
        assert_same_bits(nc.decode(encoded), expected)
        assert_same_bits(nc.decode(encoded.T), expected.T)
        assert (encoded.T.shape, encoded.T.axis) == ((45, 37), 1 - axis % 2)


def test_decoding_into_out_or_another_type():
    x = torch.randn(4, 64)
    encoded, out = nc.encode(x, "mxfp4"), torch.empty(64, 4, dtype=torch.bfloat16).T
    assert nc.decode(encoded, out=out) is out
    assert nc.decode(encoded, torch.float64).dtype == torch.float64
    assert_same_bits(out, nc.quantize(x, "mxfp4"))
    assert encoded.nbytes == 4 * (32 + 2)


def test_pytorch_reads_our_parts():
    x = torch.randn(6, 64)
    codes, scales, _ = nc.encode(x, "mxfp8").to_torch()
    assert (codes.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float8_e8m0fnu)
    values = codes.float() * scales.float().repeat_interleave(32, 1)
    assert_same_bits(values, nc.quantize(x, "mxfp8"))

    codes, scales, tensor_scale = nc.encode(x, "nvfp4").to_torch()
    assert (codes.dtype, scales.dtype) == (torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    values = unpacked(codes) * scales.float().repeat_interleave(16, 1) * tensor_scale
    assert_same_bits(values, nc.quantize(x, "nvfp4"))

    codes, scales, _ = nc.encode(x.numpy(), "fp8").to_torch()
    assert_same_bits(codes.float() * scales, nc.quantize(x, "fp8"))


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu", "e2m1fn_x2"])
def test_every_code_of_pytorchs_types_survives(name):
    is_packed = name == "e2m1fn_x2"
    dtype = getattr(torch, f"float{4 if is_packed else 8}_{name}")
    codes = torch.arange(256, dtype=torch.uint8).view(16, 16).view(dtype)
    encoded = nc.Encoded.from_torch(codes)
    assert_same_bits(nc.decode(encoded), unpacked(codes) if is_packed else codes.float())
    back = encoded.to_torch()[0]
    assert (back.dtype, back.data_ptr()) == (dtype, codes.data_ptr())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(5, 33), (1, 1), (0, 4), ()])
def test_round_trips(format, shape, tmp_path):
    encoded = nc.encode(torch.randn(shape), format, axis=0)
    path = tmp_path / "saved.safetensors"
    safetensors.torch.save_file({"other": torch.ones(1), **encoded.state_dict("w.")}, path)
    for copied in (
        nc.Encoded.from_state_dict(safetensors.torch.load_file(path), "w."),
        nc.Encoded.from_state_dict(safetensors.numpy.load_file(path), "w."),
        nc.Encoded.from_torch(*encoded.to_torch(), format=format, shape=shape, axis=0),
        pickle.loads(pickle.dumps(encoded)),
        copy.deepcopy(encoded),
    ):
        assert repr(copied) == repr(encoded)
        assert_same_bits(nc.decode(copied), nc.decode(encoded))


def test_a_transposed_view_is_saved_as_one():
    view = nc.encode(np.random.default_rng(0).random((3, 40)), "mxfp4").T
    assert_same_bits(nc.decode(nc.Encoded.from_state_dict(view.state_dict())), nc.decode(view))


def test_the_saved_layout_is_version_1():
    header = {"version": 1, "format": "mxfp4", "shape": [3], "axis": 0, "transposed": False}

    def state():
        return {
            "header": np.frombuffer(json.dumps(header).encode(), np.uint8),
            "codes": np.array([0xF1, 0x02], np.uint8),
            "scales": np.array([128], np.uint8),
        }

    assert nc.decode(nc.Encoded.from_state_dict(state())).tolist() == [1, -12, 2]
    header["version"] = 2
    with pytest.raises(ValueError, match="layout version 2"):
        nc.Encoded.from_state_dict(state())
