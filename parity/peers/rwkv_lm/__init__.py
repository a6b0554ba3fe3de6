"""RWKV-LM's model of RWKV-7 on its own CUDA kernels, in bfloat16 or with torchao's FP8.

    GRADGATE_RWKV_LM=/path/to/RWKV-LM python -m gradgate.parity.peers.rwkv_lm SPEC_JSON

The spec has `peer`, `B`, `T`, `steps`, `recompute`, and as `config` the fields of an `RwkvConfig`
without attention. A whole step is timed, and the answer is that of the transformer peers.
"""
