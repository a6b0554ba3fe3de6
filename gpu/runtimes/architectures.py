"""What the kernels have to know of each generation of GPUs. 90 stands for sm_90."""

import os

from oracle.spec.errors import check_choice

OLDEST = 80  # Ampere
HOPPER = 90
COMPILED = (80, 89, 90, 120)  # those that `make kernels` checks
PORTABLE = 89  # an RTX 4090's: no variants of its own, and the least shared memory
PORTABLE_SWITCH = "GRADGATE_PORTABLE"

_SHARED_KIB = {80: 163, 90: 227, 100: 227}


def shared_limit(architecture: int) -> int:
    """The bytes of shared memory that a block can have. A card that is here is asked instead."""
    return _SHARED_KIB.get(architecture, 99) << 10


def portable_is_forced() -> bool:
    """Then every card runs the kernels and tiles that PORTABLE would."""
    value = os.environ.get(PORTABLE_SWITCH) or "0"
    check_choice(PORTABLE_SWITCH, value, ("0", "1"))
    return value == "1"
