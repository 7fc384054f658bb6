"""QPyTorch's interface on narrowcast's formats. docs/qtorch.md lists the differences."""

from narrowcast.qtorch._install import install
from narrowcast.qtorch.number import BlockFloatingPoint, FixedPoint, FloatingPoint
from narrowcast.qtorch.number import Number as Number

__all__ = ["BlockFloatingPoint", "FixedPoint", "FloatingPoint", "install"]
