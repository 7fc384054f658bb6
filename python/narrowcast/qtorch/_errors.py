"""QPyTorch asserts, and programs catch that. Our errors are also of the usual kinds."""

import operator
from typing import Any


class BadValue(AssertionError, ValueError):
    pass


class BadType(AssertionError, TypeError):
    pass


def within(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise BadType(f"{name} is {value!r}; it must be an integer") from None
    if not low <= number <= high:
        raise BadValue(f"{name} is {number}; it must be from {low} to {high}")
    return number
