"""PEFT, PEFT with Liger's kernels, and Unsloth, each on a transformer of random weights.

`bench/launch_peer.py` starts one in a folder where it may leave files, and gives it its turn:

    python -m gradgate.parity.peers.lora SPEC_JSON

The spec has `peer`, `B`, `T`, `steps`, `recompute`, and as `config` the fields of a Qwen3, a
Qwen3.5 or a Gemma 3. A whole step is timed: forward, backward, clipping and fused AdamW.
The answer is one line of JSON, `{"ms": median, "gib": peak, "versions": {package: version}}` or
`{"error": sentence}`. If Unsloth did not compile its blocks, it adds `"variant": "uncompiled"`.
"""
