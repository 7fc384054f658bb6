"""The public ops: they check arguments, and hand the work on."""

from __future__ import annotations

from typing import Any

from narrowcast import _calls, _core, _matmul
from narrowcast._arguments import Cast, check_cast, checked_axis, checked_seed, parsed, text
from narrowcast._arrays import NUMPY, Array, Library, check_together, library_of, wide_library_of
from narrowcast._encoded import Encoded


def quantize(
    x: Array,
    format: str,
    rounding: str = "nearest",
    axis: int = -1,
    seed: int | None = None,
    out: Array | None = None,
    *,
    dtype: Any = None,
) -> Array:
    """Returns the values of `x` rounded to `format`. A gradient passes straight through.

    Args:
        x: float32, bfloat16, float16 or float64, of any shape and strides.
        format: Such as "e4m3fn", "mxfp4" or "float(e=4,m=3)".
        rounding: "nearest" (ties to even), "nearest_away", "nearest_up", "toward_zero", "up",
            "down", "odd" or "stochastic".
        axis: The axis that blocks run along.
        seed: For stochastic rounding. None draws one from the global generator of the array's
            library, so `torch.manual_seed` or `np.random.seed` governs it.
        out: Where to write: `x` itself, or an array of its shape that shares no memory with it.
        dtype: The result's type; by default that of `x`.
    """
    library = wide_library_of("x", x)
    cast = Cast(text("format", format), text("rounding", rounding), checked_axis(axis, x.ndim))
    seed = None if seed is None else checked_seed(seed)
    dtype = x.dtype if dtype is None and out is None else _result_type("x", x, x.shape, out, dtype)
    if library is NUMPY:
        target = library.empty(x, x.shape, dtype) if out is None else out
        result: Any = _calls.quantize(library, x, target, *cast, _seed(library, seed, cast))
    else:
        import narrowcast._torch_autograd as autograd

        result = autograd.quantize(x, cast, seed, out, dtype)
    rounded: Array = result
    return rounded


def encode(
    x: Array, format: str, rounding: str = "nearest", axis: int = -1, seed: int | None = None
) -> Encoded[Array]:
    """Returns `x` as the packed codes and scales of `format`. The arguments are `quantize`'s."""
    library = wide_library_of("x", x)
    cast = Cast(text("format", format), text("rounding", rounding), checked_axis(axis, x.ndim))
    native = parsed(format, rounding)
    seed = _seed(library, None if seed is None else checked_seed(seed), cast)
    shape, folded_axis = _calls.folded(x.shape, cast.axis)
    types = library.uint8, library.uint8, library.float32
    parts: list[Any] = [
        None if size is None else library.empty(x, size, dtype)
        for size, dtype in zip(native.part_shapes(shape, folded_axis), types, strict=True)
    ]
    encoded: Encoded[Array] = Encoded(format, x.shape, *parts, axis=cast.axis)
    source = library.export(x.reshape(shape))
    _core.encode(source, encoded._native(), native, seed, library.queue(x))
    return encoded


def decode(encoded: Encoded[Array], dtype: Any = None, out: Array | None = None) -> Array:
    """Returns the values that `quantize` would have given: in `out`, as `dtype`, or as float32."""
    if not isinstance(encoded, Encoded):
        raise TypeError(f"encoded is a {type(encoded).__name__}; it must be an Encoded")
    codes, shape = encoded.codes, encoded.shape
    library = library_of("encoded", codes)
    if dtype is None and out is None:
        dtype = library.float32
    dtype = _result_type("encoded", codes, shape, out, dtype)
    direct = out is not None and len(shape) <= _calls.MOST_AXES
    if out is not None and library is not NUMPY:
        import narrowcast._torch_ops as torch_ops

        direct = direct and torch_ops.claim_for_writing(out)
    folded = _calls.folded(shape, encoded.axis)[0]
    target: Any = out if direct else library.empty(codes, folded, dtype)
    _core.decode(encoded._native(), library.export(target), library.queue(codes))
    if out is None:
        values: Array = target.reshape(shape)
        return values
    if not direct:
        out[...] = target.reshape(shape)
    return out


def matmul(
    a: Array | Encoded[Array],
    b: Array | Encoded[Array],
    a_format: str | None = None,
    b_format: str | None = None,
    *,
    a_rounding: str = "nearest",
    b_rounding: str = "nearest",
    seed: int | None = None,
    dtype: Any = None,
) -> Array:
    """Returns the product of the rounded operands, summed in float32, with blocks along K.

    Shapes follow `@`: vectors, matrices, and batches that broadcast. Gradients pass straight
    through the rounding. The first call on a new problem tunes it.

    Args:
        a: M x K. Wide values, or encoded ones.
        b: K x N. For encoded N x K weights `p`, pass `p.T`.
        a_format, b_format: What a wide operand is rounded to; None is "fp32".
        a_rounding, b_rounding, seed: As in `quantize`. Each operand gets its own random bits.
        dtype: The result's type; by default the wide operands' common type, else float32.
    """
    a_array, a_cast = checked_operand("a", a, a_format, a_rounding)
    b_array, b_cast = checked_operand("b", b, b_format, b_rounding)
    check_together("b", b_array, "a", a_array)
    library = library_of("a", a_array)
    dtype = product_type(library, a, b, dtype)
    seed = None if seed is None else checked_seed(seed)
    product: Array = _matmul.multiply(library, a, b, a_cast, b_cast, seed, dtype)
    return product


def product_type(library: Library, a: Any, b: Any, dtype: Any) -> Any:
    if dtype is None:
        wide = [x.dtype for x in (a, b) if not isinstance(x, Encoded)] or [library.float32]
        dtype = library.promoted(wide[0], wide[-1])
    return library.wide_type("dtype", dtype)


def _seed(library: Library, seed: int | None, cast: Cast) -> int:
    return library.draw_seed() if seed is None and cast.is_stochastic else seed or 0


def _result_type(name: str, source: Any, shape: tuple[int, ...], out: Any, dtype: Any) -> Any:
    library = library_of(name, source)
    if dtype is not None:
        dtype = library.wide_type("dtype", dtype)
    if out is None:
        return dtype
    check_together("out", out, name, source)
    library.wide_type("out", out.dtype)
    library.check_out(out)
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must have {tuple(shape)}")
    if dtype is not None and dtype != out.dtype:
        raise TypeError(f"dtype is {dtype} and out is {out.dtype}; they must match")
    return out.dtype


def checked_operand(name: str, x: Any, format: str | None, rounding: str) -> tuple[Any, Cast]:
    """Returns an array that stands for the operand's library and device, and its cast."""
    if not isinstance(x, Encoded):
        wide_library_of(name, x)
        format = "fp32" if format is None else text(f"{name}_format", format)
        return x, Cast(format, text(f"{name}_rounding", rounding))
    if format is not None:
        check_cast(f"{name}_format", format, f"{name}_rounding", rounding)
        if parsed(format).format != x.format:
            raise ValueError(f"{name}_format is {format!r}, but {name} is encoded as {x.format!r}")
    if rounding != "nearest":
        raise ValueError(f"{name}_rounding is {rounding!r}, but {name} is already encoded")
    return x.codes, Cast(x.format)
