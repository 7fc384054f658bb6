"""What the ops need from an array library, and NumPy's side of it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", NDArray[Any], "torch.Tensor")

WIDE_TYPES = "float32, bfloat16, float16 or float64"


class Library(Protocol):
    uint8: Any
    float32: Any

    def check(self, name: str, x: Any) -> None:
        """Refuses all but a dense array on a kind of device that we know."""

    def wide_type(self, name: str, dtype: Any) -> Any:
        """Returns the library's object for a type that the kernels read and write."""

    def check_out(self, out: Any) -> None: ...

    def promoted(self, first: Any, second: Any) -> Any: ...

    def device(self, x: Any) -> str: ...

    def empty(self, like: Any, shape: Sequence[int], dtype: Any) -> Any: ...

    def expand(self, x: Any, shape: Sequence[int]) -> Any: ...

    def export(self, x: Any) -> object:
        """Returns something that the native module can view."""

    def queue(self, x: Any) -> int:
        """Returns the vendor's handle of the current stream on the array's device."""

    def draw_seed(self) -> int: ...

    def as_bytes(self, x: Any) -> Any:
        """Returns the array's bytes, contiguous, with the last axis widened."""

    def from_bytes(self, data: bytes) -> Any: ...


class NumPy:
    uint8: Any = np.dtype(np.uint8)
    float32: Any = np.dtype(np.float32)

    def check(self, name: str, x: NDArray[Any]) -> None:
        if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; it must be a plain one")

    def wide_type(self, name: str, dtype: Any) -> np.dtype[Any]:
        try:
            wide: np.dtype[Any] = np.dtype(dtype)
        except TypeError:
            raise TypeError(f"{name} is {dtype!r}; it must be NumPy's {WIDE_TYPES}") from None
        if not wide.isnative or (wide.char not in "efd" and wide.name != "bfloat16"):
            raise TypeError(f"{name} is {wide}; it must be {WIDE_TYPES}")
        return wide

    def check_out(self, out: NDArray[Any]) -> None:
        if not out.flags.writeable:
            raise ValueError("out is read-only; it must be writable")
        if not out.flags.aligned:
            raise ValueError(f"out is not aligned for {out.dtype}; it must be")

    def promoted(self, first: np.dtype[Any], second: np.dtype[Any]) -> Any:
        if first == second:
            return first
        return np.dtype(np.float64 if 8 in (first.itemsize, second.itemsize) else np.float32)

    def device(self, x: NDArray[Any]) -> str:
        return "cpu"

    def empty(self, like: NDArray[Any], shape: Sequence[int], dtype: Any) -> NDArray[Any]:
        return np.empty(shape, dtype)

    def expand(self, x: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        return np.broadcast_to(x, shape)

    def export(self, x: NDArray[Any]) -> object:
        x = np.asarray(x) if x.flags.aligned else np.array(x)
        return x if x.dtype.char in "efdBi" else x.view(np.uint16)

    def queue(self, x: NDArray[Any]) -> int:
        return 0

    def draw_seed(self) -> int:
        return int.from_bytes(np.random.bytes(8), "little")

    def as_bytes(self, x: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(x).view(np.uint8)

    def from_bytes(self, data: bytes) -> NDArray[Any]:
        return np.array(list(data), np.uint8)


NUMPY: Library = NumPy()


def library_of(name: str, x: Any) -> Library:
    """Returns the library of an array that the native module can view."""
    library: Library
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        from narrowcast._torch_arrays import TORCH

        library = TORCH
    elif isinstance(x, np.ndarray):
        library = NUMPY
    else:
        raise TypeError(
            f"{name} is a {type(x).__name__}; it must be a NumPy array or a PyTorch tensor"
        )
    library.check(name, x)
    return library


def wide_library_of(name: str, x: Any) -> Library:
    library = library_of(name, x)
    library.wide_type(name, x.dtype)
    return library


def check_together(name: str, x: Any, other_name: str, other: Any) -> None:
    """Refuses an `x` of another library or device than `other`."""
    library = library_of(other_name, other)
    if library_of(name, x) is not library:
        raise TypeError(
            f"{name} is a {type(x).__name__} and {other_name} is a {type(other).__name__}; "
            "both must be NumPy's or both PyTorch's"
        )
    if library.device(x) != library.device(other):
        raise ValueError(
            f"{name} is on {library.device(x)} and {other_name} on {library.device(other)}; "
            "they must be on one device"
        )
