"""Narrow number formats for NumPy arrays and PyTorch tensors.

An op returns the kind of array that it was given. PyTorch is imported only if it is used.
"""

from narrowcast._core import __version__
from narrowcast._encoded import Encoded
from narrowcast._ops import decode, encode, matmul, quantize

__all__ = ["Encoded", "__version__", "decode", "encode", "matmul", "quantize"]
