"""Brings the shapes that `@` takes to those of one GEMM: matrices, and one batch axis."""

import math
from typing import Any

from narrowcast import _calls, _core
from narrowcast._arguments import Cast, check_cast
from narrowcast._arrays import NUMPY, Library
from narrowcast._encoded import Encoded

Shape = tuple[int, ...]


def multiply(
    library: Library, a: Any, b: Any, a_cast: Cast, b_cast: Cast, seed: int | None, dtype: Any
) -> Any:
    if misfit := _misfit(a, b):
        raise ValueError(f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; {misfit}")
    rows = tuple(a.shape[-2:-1])
    columns = (b.shape[-1],) if b.ndim > 1 else ()
    batch = _broadcast(tuple(a.shape[:-2]), tuple(b.shape[:-2])) or ()
    a = _stacked(library, "a", a[None] if a.ndim == 1 else a, batch)
    b = _stacked(library, "b", b[:, None] if b.ndim == 1 else b, batch)
    if library is NUMPY:
        if seed is None and (a_cast.is_stochastic or b_cast.is_stochastic):
            seed = library.draw_seed()
        product = gemm(library, a, b, a_cast, b_cast, seed or 0, dtype)
    else:
        import narrowcast._torch_autograd as autograd

        product = autograd.matmul(a, b, a_cast, b_cast, seed, dtype)
    return product.reshape((*batch, *rows, *columns))


def gemm(
    library: Library, a: Any, b: Any, a_cast: Cast, b_cast: Cast, seed: int, dtype: Any
) -> Any:
    """Multiplies operands that `_stacked` has prepared, at once."""
    operands = []
    for stream, (name, x, cast) in enumerate((("a", a, a_cast), ("b", b, b_cast))):
        check_cast(f"{name}_format", cast.format, f"{name}_rounding", cast.rounding)
        if isinstance(x, Encoded):
            operands.append(_core.Operand(x._native(stacked_shape(x)[:-2])))
        else:
            operands.append(_calls.operand(library, name, x, *cast[:2], seed, stream))
    like = a.codes if isinstance(a, Encoded) else a
    out = library.empty(like, _calls.product_shape(stacked_shape(a), stacked_shape(b)), dtype)
    _core.gemm(operands[0], operands[1], None, library.export(out), library.queue(out))
    return out


def stacked_shape(x: Any) -> Shape:
    count = math.prod(x.shape[:-2])
    return tuple(x.shape[-2:]) if count == 1 else (count, *x.shape[-2:])


def _misfit(a: Any, b: Any) -> str | None:
    if any(x.ndim < (2 if isinstance(x, Encoded) else 1) for x in (a, b)):
        return "a wide operand needs one axis or more, and an encoded one two"
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        return "the inner sizes must match"
    if _broadcast(tuple(a.shape[:-2]), tuple(b.shape[:-2])) is None:
        return "the batch axes must broadcast"
    return None


def _broadcast(first: Shape, second: Shape) -> Shape | None:
    first = (1,) * (len(second) - len(first)) + first
    second = (1,) * (len(first) - len(second)) + second
    if any(m != n and m != 1 and n != 1 for m, n in zip(first, second, strict=True)):
        return None
    return tuple(n if m == 1 else m for m, n in zip(first, second, strict=True))


def _stacked(library: Library, name: str, x: Any, batch: Shape) -> Any:
    """Returns a matrix that the whole batch shares, or one matrix for each of its members."""
    if math.prod(x.shape[:-2]) not in (1, math.prod(batch)):
        if isinstance(x, Encoded):
            raise ValueError(
                f"{name} is encoded with shape {x.shape}; it must be one matrix, or have the whole "
                f"batch {batch}"
            )
        x = library.expand(x, (*batch, *x.shape[-2:]))
    return x if isinstance(x, Encoded) else x.reshape(stacked_shape(x))
