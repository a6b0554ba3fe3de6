"""What each GPU op must compute, composed from the oracle's ops.

A reference has its op's name, and takes those of the op's arguments that it names: tensors as
float64 arrays, as they were before the op ran. It returns the expected results and written
arguments by name.
"""

from parity.references import attention, nf4, optimizer, plain, products, time_mix, transformer, wkv
from parity.references.registry import REFERENCES

__all__ = [
    "REFERENCES",
    "attention",
    "nf4",
    "optimizer",
    "plain",
    "products",
    "time_mix",
    "transformer",
    "wkv",
]
