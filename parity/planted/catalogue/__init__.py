"""Every planted bug. Each names a cheap case of the gate that catches it."""

from parity.planted.catalogue import (
    attention,
    common,
    gates,
    gpu_only,
    hopper_attention,
    host,
    lora,
    products,
    projections,
    relay,
    rwkv,
    split,
    transformer,
    tuning,
    wkv,
)

MODULES = (
    *(wkv, relay, gates, attention, hopper_attention, products, rwkv, transformer, common, split),
    *(lora, host, projections, tuning, gpu_only),
)
PARTS = [module.BUGS for module in MODULES]
BUGS = {bug.name: bug for part in PARTS for bug in part}
