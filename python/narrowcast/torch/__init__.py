"""Training PyTorch models in narrow formats."""

from narrowcast.torch._convert import convert, left_alone
from narrowcast.torch._optimizer import Optimizer
from narrowcast.torch._quantizer import Quantizer
from narrowcast.torch._report import Report

__all__ = ["Optimizer", "Quantizer", "Report", "convert", "left_alone"]
