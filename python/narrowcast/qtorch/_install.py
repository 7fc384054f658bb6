"""Making `import qtorch` resolve to this package."""

import importlib
import sys
from pathlib import Path

STAND_IN_FOLDER = str(Path(__file__).with_name("_path"))

# QPyTorch's subpackages, each with the modules inside it.
_SUBMODULES = {
    "number": (),
    "quant": ("quant_function", "quant_module"),
    "optim": ("optim_low",),
    "auto_low": ("auto_low",),
}


def install() -> None:
    """Makes `import qtorch` give this package, here and in `multiprocessing` children."""
    package = sys.modules["narrowcast.qtorch"]
    if sys.modules.get("qtorch", package) is not package:
        raise RuntimeError("QPyTorch is already imported; call install() before importing qtorch")
    aliases = {"qtorch": package}
    for name, inner_names in _SUBMODULES.items():
        module = aliases[f"qtorch.{name}"] = importlib.import_module(f"narrowcast.qtorch.{name}")
        for inner in inner_names:
            aliases[f"qtorch.{name}.{inner}"] = module
            setattr(module, inner, module)
    sys.modules.update(aliases)
    if STAND_IN_FOLDER not in sys.path:
        # After the script's own folder, which programs expect to find first.
        sys.path.insert(1, STAND_IN_FOLDER)
