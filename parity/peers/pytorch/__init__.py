"""The PyTorch baseline: eager, under bfloat16 autocast, with no custom kernels.

It runs in a process of its own, so that gradgate never imports PyTorch:

    python -m gradgate.parity.peers.pytorch SPEC_JSON

| kind      | sizes        | what is timed                                  |
|-----------|--------------|------------------------------------------------|
| wkv       | B, T, H      | the op, forward and backward                   |
| gradients | B, T, config | the model, forward and backward                |
| step      | B, T, config | the same, then clipping and fused AdamW        |

`config` holds the fields of an `RwkvConfig`. Attention is always dense: PyTorch has no MoBA.
The answer is one line of JSON, `{"ms": median, "gib": peak, "versions": {package: version}}` or
`{"error": sentence}`. A model that fitted only by recomputing its blocks in the backward pass adds
`"variant": "recomputing"`.
"""
