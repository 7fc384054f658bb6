"""The tuner's settings, and users' kernels."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from narrowcast import _core
from narrowcast._arguments import text

Path = str | os.PathLike[str]


@contextlib.contextmanager
def settings(
    *,
    tune: str | None = None,
    store: Path | None = None,
    shipped_stores: Sequence[Path] | None = None,
    kernel: str | None = None,
    deterministic: bool | None = None,
    log: bool | None = None,
) -> Iterator[None]:
    """Changes the tuner's settings, for every thread, until the block ends.

    Each stands for the NARROWCAST_ variable of its name; None leaves one as it is.

    Args:
        tune: "on", "resume", "cached", "record" or "off".
        store: The store's file.
        shipped_stores: Stores that are read after it, and never written.
        kernel: Forces a "provider", a "kernel" or a "provider/kernel"; "" forces none.
        deterministic: Whether results depend on neither timing nor thread count.
        log: Whether each choice is explained on standard error.
    """
    before, changed = _core.settings(), _core.settings()
    if tune is not None:
        modes = _core.TuneMode.__members__
        if text("tune", tune) not in modes:
            raise ValueError(f"tune is {tune!r}; it must be one of {', '.join(modes)}")
        changed.tune = modes[tune]
    if store is not None:
        changed.store = _path("store", store)
    if shipped_stores is not None:
        if isinstance(shipped_stores, str | os.PathLike):
            raise TypeError(f"shipped_stores is {shipped_stores!r}; it must be a list of paths")
        changed.shipped_stores = [_path("shipped_stores", path) for path in shipped_stores]
    if kernel is not None:
        changed.kernel = text("kernel", kernel)
    if deterministic is not None:
        changed.deterministic = _switch("deterministic", deterministic)
    if log is not None:
        changed.log = _switch("log", log)
    _core.configure(changed)
    try:
        yield
    finally:
        _core.configure(before)


def register_kernel(
    name: str,
    version: str,
    multiply: Callable[..., object],
    *,
    arrays: str = "torch",
    format: str | None = None,
    accepts: Callable[[int, int, int], bool] | None = None,
    device: str = "cpu",
) -> None:
    """Adds a candidate for every GEMM, to be verified, raced and stored like any other.

    Args:
        name: Its provider's name, which a process can register once.
        version: Stored results of another version are passed over.
        multiply: Called as `multiply(a, b, out=out)`, like `torch.mm`, to write `a @ b` into the
            float32 matrix `out`. The three are valid only during the call.
        arrays: What it takes: "torch" tensors or "numpy" arrays.
        format: With None, `a` and `b` are float32 and rounded already. With a format, the kernel
            is offered only problems that round both to it, to nearest, and must do so itself.
        accepts: Given M, N and K, whether it takes that size.
        device: It serves every device of this one's kind. "cuda" means what it does to PyTorch.
    """
    if not callable(multiply):
        raise TypeError(f"multiply is {multiply!r}; it must be callable")
    if accepts is not None and not callable(accepts):
        raise TypeError(f"accepts is {accepts!r}; it must be callable")
    if arrays not in ("torch", "numpy"):
        raise ValueError(f"arrays is {arrays!r}; it must be 'torch' or 'numpy'")
    if arrays == "numpy" and device != "cpu":
        raise ValueError(f"device is {device!r}; NumPy arrays live on 'cpu'")
    if text("device", device).partition(":")[0] == "cuda":
        from narrowcast._torch_arrays import gpu_kind

        device = device.replace("cuda", gpu_kind())

    def call(a: Any, b: Any, out: Any) -> None:
        if arrays == "numpy":
            multiply(a, b, out=out)
            return
        import torch

        # The caller's autocast would narrow the product.
        with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
            multiply(a, b, out=out)

    _core.register_kernel(
        text("name", name),
        text("version", version),
        call,
        None if format is None else text("format", format),
        accepts,
        device,
        arrays == "torch",
    )


def _path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} is {value!r}; it must be a path")
    return os.path.abspath(value)


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")
    return value
