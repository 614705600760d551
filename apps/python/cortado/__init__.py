"""Cortado's nets, solvers and primitives. `cortado.torch` runs PyTorch's models on them."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

MODELS = Path(__file__).parent / "models"
"""The folder of the nets and solvers that come with Cortado."""

__version__: str
__all__ = ["MODELS", "TEST", "TRAIN", "Blob", "Error", "Net", "Parameter", "Solver"]
__all__ += ["NetSpec", "Prediction", "Top", "gpu_count", "run"]
__all__ += ["FitResult", "fit"]

if TYPE_CHECKING:
    from ._fit import FitResult, fit
    from ._images import Prediction
    from ._native import Error, gpu_count
    from ._net import TEST, TRAIN, Blob, Net, Parameter
    from ._operations import run
    from ._solver import Solver
    from ._spec import NetSpec, Top
else:
    # A process has one cuBLASLt: whichever is loaded first. PyTorch needs its own and we can use
    # any, so the native module is not loaded until it is used, by when the imports are over.
    def __getattr__(name):
        if name in __all__ or name == "__version__":
            for part in "_operations", "_spec", "_net", "_solver", "_fit", "_native":
                if hasattr(module := importlib.import_module(f".{part}", __name__), name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return [*__all__, "__version__"]
