"""Every planted bug. Each names a cheap case of the gate that catches it."""

from gradgate.parity.planted.catalogue import (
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

PARTS = [
    wkv.BUGS,
    relay.BUGS,
    gates.BUGS,
    attention.BUGS,
    hopper_attention.BUGS,
    products.BUGS,
    rwkv.BUGS,
    transformer.BUGS,
    common.BUGS,
    split.BUGS,
    lora.BUGS,
    host.BUGS,
    projections.BUGS,
    tuning.BUGS,
    gpu_only.BUGS,
]
BUGS = {bug.name: bug for part in PARTS for bug in part}
