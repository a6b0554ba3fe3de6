"""Every planted bug. Each names a cheap case of the gate that catches it."""

from parity.planted.catalogue import attention, common, gpu_only, host, rwkv, transformer, wkv

PARTS = [part.BUGS for part in (wkv, attention, rwkv, transformer, common, host, gpu_only)]
BUGS = {bug.name: bug for part in PARTS for bug in part}
