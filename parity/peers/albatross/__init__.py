"""Albatross's decoding of RWKV-7 in float16, with states in float16 or float32.

    GRADGATE_ALBATROSS=/path/to/Albatross python -m gradgate.parity.peers.albatross SPEC_JSON

The spec has `peer`, `B`, `steps`, `temperature`, `top_p`, and as `config` the fields of an
`RwkvConfig` without attention. One token of each row is timed, which costs the same after any
number of tokens. The answer is that of `transformers-static`.
"""
