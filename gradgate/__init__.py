"""Train language models without PyTorch, with gradients that are checked first."""

from importlib import import_module
from typing import TYPE_CHECKING

from oracle.spec.errors import GradgateError

if TYPE_CHECKING:
    from gradgate.model import LossAndGrads, Model, load

__all__ = ["GradgateError", "LossAndGrads", "Model", "__version__", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Put off importing NumPy until a model is wanted, so that `--help` answers at once."""
    if name in __all__:
        return getattr(import_module("gradgate.model"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
