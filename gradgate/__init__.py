"""Train language models without PyTorch, with gradients that are checked first."""

from importlib import import_module
from typing import TYPE_CHECKING

from gradgate.oracle.spec.errors import GradgateError

if TYPE_CHECKING:
    from gradgate.checking import CheckReport, check
    from gradgate.model import LossAndGrads, Model, load

__all__ = ["CheckReport", "GradgateError", "LossAndGrads", "Model", "__version__", "check", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Put off importing NumPy until it is needed, so that `--help` answers at once."""
    if name in __all__:
        module = "checking" if name in ("CheckReport", "check") else "model"
        return getattr(import_module(f"gradgate.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
