"""Train language models without PyTorch, with gradients that are checked first."""

from importlib import import_module
from typing import TYPE_CHECKING

from gradgate.oracle.spec.errors import GradgateError
from gradgate.version import __version__

if TYPE_CHECKING:
    from gradgate.checking import check
    from gradgate.generation import Completion, Stream
    from gradgate.model import LossAndGrads, Model, load
    from gradgate.parity.check.report import CheckReport
    from gradgate.trainer import Run, Trainer, train
    from gradgate.training.config import TrainConfig

__all__ = [
    "CheckReport",
    "Completion",
    "GradgateError",
    "LossAndGrads",
    "Model",
    "Run",
    "Stream",
    "TrainConfig",
    "Trainer",
    "__version__",
    "check",
    "load",
    "train",
]

_MODULES = {
    "checking": ("CheckReport", "check"),
    "generation": ("Completion", "Stream"),
    "model": ("LossAndGrads", "Model", "load"),
    "trainer": ("Run", "Trainer", "train"),
    "training.config": ("TrainConfig",),
}


def __getattr__(name: str) -> object:
    """Put off importing NumPy until it is needed, so that `--help` answers at once."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"gradgate.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
