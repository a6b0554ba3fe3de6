"""References for NF4. Codes are integers below 256, so one that is off by one fails."""

import numpy as np

from gradgate.oracle.ops import nf4
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import BLOCK, NestedScales, Nf4
from gradgate.parity.references.registry import Expected, reference

BY_BLOCK = {"values": "_", "scales": "S", "*": "S _"}


@reference(BY_BLOCK, as_stored=True)
def nf4_encode(weight: Array) -> Expected:
    stored = nf4.quantize(weight)
    return {"packed": stored.packed.reshape(len(weight), -1), "scales": np.asarray(stored.scales)}


@reference(lambda arguments: BY_BLOCK if arguments["out"].shape[1] == BLOCK else {}, as_stored=True)
def nf4_decode(packed: Array, scales: Array, out: Array) -> Expected:
    return {"out": nf4.dequantize(Nf4(out.shape, packed.ravel(), scales))}


@reference({}, as_stored=True)
def nf4_nest(scales: Array) -> Expected:
    nested = nf4.nest(scales)
    return {"codes": nested.codes, "absmax": nested.absmax, "offset": np.array([nested.offset])}


@reference({}, as_stored=True)
def nf4_unnest(codes: Array, absmax: Array, offset: Array, values: Array) -> Expected:
    return {"out": nf4.unnest(NestedScales(codes, absmax, float(offset[0]), values))}
