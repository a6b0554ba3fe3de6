"""What each GPU op must compute, composed from the oracle's ops.

A reference has its op's name, in a file named like the op's in `gpu/ops`. It takes those of the
op's arguments that it names: tensors as float64 arrays, as they were before the op ran. It returns
the expected results and written arguments by name.
"""

import pkgutil
from importlib import import_module

from gradgate.parity.references.registry import REFERENCES

__all__ = ["REFERENCES"]

for _module in pkgutil.iter_modules(__path__):  # a reference registers itself as it is imported
    import_module(f"{__name__}.{_module.name}")
