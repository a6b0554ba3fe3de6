"""Other libraries' kernels for the gated delta rule, WKV, attention and MoBA, in both passes.

    python -m gradgate.parity.peers.ops SPEC_JSON

The spec has `peer`, `steps`, the case's sizes, and as `kind` the name of the op's module here.
The answer is that of the transformer peers. Like ours, the passes are replayed from a CUDA graph
if that is faster; if they cannot be captured, it adds `"variant": "eager"`.
"""
