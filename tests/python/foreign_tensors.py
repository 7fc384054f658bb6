"""A program: calls the binding with DLPack tensors that lie in an emulated GPU's memory.

Takes the renamed emulator's file, DLPack's device type, and the kind that PyTorch's "cuda" is.
"""

import ctypes
import sys
from ctypes import c_char_p, c_int, c_int32, c_size_t, c_void_p, py_object

import numpy as np

import narrowcast as nc
from narrowcast import _core

DEVICE = 1
gpu = ctypes.CDLL(sys.argv[1])
gpu.allocate.restype = gpu.create_stream.restype = c_void_p
gpu.allocate.argtypes = c_int, c_size_t
gpu.start_upload.argtypes = gpu.download.argtypes = c_int, c_void_p, c_void_p, c_void_p, c_size_t
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorHead(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32))


class OnGpu:
    def __init__(self, values, stream):
        self.values = values
        self.address = gpu.allocate(DEVICE, values.nbytes)
        assert not gpu.start_upload(DEVICE, stream, self.address, values.ctypes.data, values.nbytes)

    def dlpack(self):
        capsule = self.values.__dlpack__()
        head = TensorHead.from_address(capsule_pointer(capsule, b"dltensor"))
        head.data, head.device_type, head.device_id = self.address, int(sys.argv[2]), DEVICE
        return capsule

    def read(self, stream):
        values = np.empty_like(self.values)
        assert not gpu.download(DEVICE, stream, values.ctypes.data, self.address, values.nbytes)
        return values


assert gpu.narrowcast_plugin(ctypes.create_string_buffer(256))
_core.set_cuda_kind(sys.argv[3])
side = gpu.create_stream(DEVICE)
values = np.random.default_rng(0).integers(-40, 40, (64, 64)).astype(np.float32)
x, y, d = (OnGpu(array, side) for array in (values, np.zeros_like(values), np.zeros_like(values)))

_core.quantize(x.dlpack(), y.dlpack(), _core.Cast("mxfp4", "stochastic"), -1, 7, 0, 0, side)
a, b = (_core.Operand("a", t.dlpack(), _core.Cast("mxfp8", "nearest"), 0, 0) for t in (y, x))
_core.gemm(a, b, None, d.dlpack(), side)

# Fresh memory is NaN, and the side stream has not even made the uploads.
assert np.isnan(y.read(None)).all()
assert np.isnan(d.read(None)).all()
rounded = nc.quantize(values, "mxfp4", "stochastic", seed=7)
np.testing.assert_array_equal(y.read(side), rounded)
np.testing.assert_array_equal(d.read(side), rounded @ nc.quantize(values, "mxfp8", axis=0))
