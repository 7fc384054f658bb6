"""Narrow number formats for NumPy arrays and PyTorch tensors.

An op returns the kind of array that it was given. PyTorch is imported only if it is used.
"""

from narrowcast._core import __version__
from narrowcast._encoded import Encoded
from narrowcast._grouped import grouped_matmul
from narrowcast._ops import decode, encode, matmul, quantize
from narrowcast._pin import pin
from narrowcast._tuning import register_kernel, settings

__all__ = [
    "Encoded",
    "__version__",
    "decode",
    "encode",
    "grouped_matmul",
    "matmul",
    "pin",
    "quantize",
    "register_kernel",
    "settings",
]
