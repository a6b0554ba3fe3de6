"""The gated delta rule of FlashQLA or of flash-linear-attention, forward and backward.

    python -m gradgate.parity.peers.delta_rule SPEC_JSON

The spec has `peer`, `steps`, and the `B`, `T`, `H`, `N`, `group` and `decays` of a `DeltaCase`.
The answer is that of the LoRA peers. Like ours, the passes are replayed from a CUDA graph if that
is faster; if they cannot be captured, it adds `"variant": "eager"`.
"""
