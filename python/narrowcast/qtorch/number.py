"""QPyTorch's descriptions of number formats."""

from narrowcast.qtorch._errors import BadType, within

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "Number"]

WIDEST_WORD = 53
FINEST_STEP = 100
MOST_AXES = 64


class Number:
    """The base of the three formats."""


class FixedPoint(Number):
    """`wl` bits with the sign, `fl` of them after the point.

    `clamp` saturates at the ends of the range, and `symmetric` leaves out the lowest value.
    """

    def __init__(self, wl: int, fl: int, clamp: bool = True, symmetric: bool = False) -> None:
        if not isinstance(symmetric, bool):
            raise BadType(f"symmetric is {symmetric!r}; it must be True or False")
        self.wl = within("wl", wl, 1, WIDEST_WORD)
        self.fl = within("fl", fl, 1, FINEST_STEP)
        self.clamp = clamp
        self.symmetric = symmetric

    def __repr__(self) -> str:
        return f"FixedPoint (wl={self.wl}, fl={self.fl})"


class FloatingPoint(Number):
    """`exp` exponent bits and `man` mantissa bits, with subnormals."""

    def __init__(self, exp: int, man: int) -> None:
        self.exp = within("exp", exp, 1, 8)
        self.man = within("man", man, 1, 23)

    def __repr__(self) -> str:
        return f"FloatingPoint (exponent={self.exp}, mantissa={self.man})"


class BlockFloatingPoint(Number):
    """`wl` bits under a shared exponent: one for each index along `dim`, or with -1, one in all."""

    def __init__(self, wl: int, dim: int = -1) -> None:
        self.wl = within("wl", wl, 2, WIDEST_WORD)
        self.dim = within("dim", dim, -1, MOST_AXES - 1)

    def __repr__(self) -> str:
        return f"BlockFloatingPoint (wl={self.wl}, dim={self.dim})"
