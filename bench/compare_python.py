"""Times the Python front end beside QPyTorch, torchao and PyTorch, with allocation included.

The two sides of each line take turns, and a ratio is the median of the turns' ratios. QPyTorch and
torchao are used if they can be imported.

    python bench/compare_python.py [large] [small] [step]
"""

import argparse
import copy
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch

import narrowcast as nc
import narrowcast.torch
from narrowcast.qtorch import quant

Work = Callable[[], object]
UNITS = {"s": 1, "ms": 1e3, "us": 1e6}
QUANTISERS = {"float_quantize": (4, 3), "fixed_point_quantize": (8, 4), "block_quantize": (8,)}


def peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        print(f"skipped: {name} cannot be imported ({error})")
        return None


def seconds(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def race(label: str, ours: Work, theirs: Work, turns: int, unit: str, calls: int = 1) -> float:
    """Prints both times, and returns theirs over ours."""
    ours(), theirs()  # tuning and first touches are not timed
    pairs = [(seconds(ours, calls), seconds(theirs, calls)) for _ in range(turns)]
    ratios = [b / a for a, b in pairs]
    a, b = (statistics.median(times) * UNITS[unit] for times in zip(*pairs, strict=True))
    ratio = statistics.median(ratios)
    print(
        f"  {label:34} {a:8.2f} {unit} against {b:8.2f} {unit}  "
        f"{ratio:6.2f}x  ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return ratio


def race_quantisers(
    qtorch: ModuleType, x: torch.Tensor, turns: int, unit: str, calls: int
) -> list[float]:
    return [
        race(
            f"{name}, {rounding}",
            partial(getattr(quant, name), x, *sizes, rounding=rounding),
            partial(getattr(qtorch, name), x, *sizes, rounding=rounding),
            turns,
            unit,
            calls,
        )
        for name, sizes in QUANTISERS.items()
        for rounding in ("nearest", "stochastic")
    ]


def large(turns: int) -> None:
    x = torch.randn(4096, 4096)
    if qtorch := peer("qtorch.quant"):
        print("4096 x 4096, against QPyTorch")
        ratios = race_quantisers(qtorch, x, turns, "ms", 1)
        print(f"  geometric mean: {statistics.geometric_mean(ratios):.1f} times as fast")
    if mx := peer("torchao.prototype.mx_formats.mx_tensor"):

        def round_trip() -> torch.Tensor:
            return mx.MXTensor.to_mx(x, torch.float8_e4m3fn, 32).dequantize(torch.float32)

        if not torch.equal(nc.quantize(x, "mxfp8"), round_trip()):
            raise SystemExit("torchao's MXFP8 values differ from ours")
        print("4096 x 4096, against torchao's MXFP8 round trip")
        race("quantize", lambda: nc.quantize(x, "mxfp8"), round_trip, turns, "ms")
        race("decode(encode)", lambda: nc.decode(nc.encode(x, "mxfp8")), round_trip, turns, "ms")


def small(turns: int) -> None:
    if qtorch := peer("qtorch.quant"):
        print("64 elements, against QPyTorch")
        ratios = race_quantisers(qtorch, torch.randn(64), 3 * turns, "us", 1000)
        print(f"  at worst {1 / min(ratios):.2f} times QPyTorch's time")


def step(turns: int) -> None:
    transformers = peer("transformers")
    if transformers is None:
        return
    config = transformers.GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    plain = transformers.GPT2LMHeadModel(config)
    converted = narrowcast.torch.convert(copy.deepcopy(plain), "mxfp8")
    tokens = torch.randint(config.vocab_size, (4, 256))

    def trainer(model: torch.nn.Module) -> Work:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

        def train() -> None:
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return train

    print("A GPT-2 (124M) step on 4 x 256 tokens, against PyTorch's fp32")
    ratio = race("mxfp8, head included", trainer(converted), trainer(plain), turns, "s")
    print(f"  the converted step costs {1 / ratio:.2f} times the plain one")


def main() -> None:
    parts = {"large": large, "small": small, "step": step}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="large, small or step; all by default")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts) or arguments.turns < 1:
        parser.error("parts are large, small and step, and --turns is at least 1")
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads; ours comes first")
    for name in arguments.parts or parts:
        parts[name](arguments.turns)


if __name__ == "__main__":
    main()
