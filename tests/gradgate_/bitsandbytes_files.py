"""A model as bitsandbytes saves it. tests/crosscheck reads files of the library itself."""

import json

import numpy as np

from gradgate.oracle.ops.nf4 import quantize
from gradgate.oracle.spec.nf4 import NF4_VALUES
from tests.gradgate_.models import QWEN3, random_weights, write_model

WEIGHTS = random_weights(QWEN3)
MATRICES = [name for name in WEIGHTS if name.endswith("_proj.weight")]
SETTINGS = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def parts(name, double=False, storage=np.uint8, **changes):
    stored = quantize(WEIGHTS[name], double)
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": stored.shape}
    tensors = {"": stored.packed.view(storage)[:, None], ".quant_map": NF4_VALUES}
    tensors[".absmax"] = stored.scales.codes if double else stored.scales
    if double:
        state |= {"nested_blocksize": 256, "nested_offset": stored.scales.offset}
        tensors[".nested_absmax"] = stored.scales.absmax
        tensors[".nested_quant_map"] = stored.scales.values
    text = json.dumps(state | changes).encode()
    tensors[".quant_state.bitsandbytes__nf4"] = np.frombuffer(text, np.uint8)
    return {name + suffix: tensor for suffix, tensor in tensors.items()}


def write_in_4_bits(folder, names=MATRICES, shards=1, **options):
    tensors = WEIGHTS | {k: v for name in names for k, v in parts(name, **options).items()}
    return write_model(folder, QWEN3, tensors, None, shards, quantization_config=SETTINGS)
