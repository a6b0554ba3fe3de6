"""Ranks that may not open each other's GPUs, as under Slurm's --gpus-per-task.

Slurm then puts each task in a cgroup with its own GPU alone. NCCL takes such a GPU for one that
CUDA_VISIBLE_DEVICES merely hides, tries to map its memory, and fails with "invalid device ordinal".
"""

import os
import warnings
from pathlib import Path

from gradgate.distributed.ranks import Ranks

DEVICES = Path("/dev")
# No mapping of a peer's memory, no multicast, and plain /dev/shm between a machine's ranks.
THROUGH_THE_HOST = {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}


def route_around_isolation(ranks: Ranks) -> None:
    """Have NCCL use the host's memory if the ranks of some machine are isolated.

    All ranks call this before their first call of NCCL. The user's own settings stay.
    """
    views = set(ranks.exchange((ranks.machine, _allowed_devices())))
    if len(views) == len({machine for machine, _ in views}):
        return
    for name, value in THROUGH_THE_HOST.items():
        os.environ.setdefault(name, value)
    if not ranks.rank:
        warnings.warn(
            "The ranks may not open each other's GPUs, so the gradients pass through the host, "
            "which is slower; under Slurm, ask for --gpus-per-node in place of --gpus-per-task, or "
            "give srun --gres-flags=allow-task-sharing.",
            stacklevel=2,
        )


def _allowed_devices() -> frozenset[str]:
    """The GPUs' device files that this process may use. CUDA_VISIBLE_DEVICES has no say in it."""
    return frozenset(x.name for x in DEVICES.glob("nvidia[0-9]*") if os.access(x, os.R_OK))
