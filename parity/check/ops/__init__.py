"""The ops that can be checked. Each file is one: `rms_norm.py` defines the `Op` class `RmsNorm`."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from gradgate.oracle.spec.errors import GradgateError, check_choice
from gradgate.parity.check.op import Op


def open_op(name: str, **options: Any) -> Op:
    """Find an op by its name, and give it its options."""
    check_choice("op", name, tuple(module.name for module in iter_modules(__path__)))
    op = getattr(import_module(f"{__name__}.{name}"), name.title().replace("_", ""))
    for key in options:
        if key not in op.__dataclass_fields__:
            raise GradgateError(f"{name} has no option {key}.")
    return op(**options)
