"""transformers' models on random weights: with PEFT, Liger, Unsloth, `torch.compile` or torchao.

`bench/launch_peer.py` starts one in a folder where it may leave files, and gives it its turn:

    python -m gradgate.parity.peers.transformer SPEC_JSON

The spec has `peer`, `B`, `T`, `steps`, `recompute`, and as `config` the fields of a Qwen3, a
Qwen3.5 or a Gemma 3, whose adapter trains if it has one, or else every weight. A whole step is
timed: forward, backward, clipping and fused AdamW.
The answer is one line of JSON, `{"ms": median, "gib": peak, "versions": {package: version}}` or
`{"error": sentence}`. If Unsloth did not compile its blocks, it adds `"variant": "uncompiled"`.

For `transformers-static` the spec has a Qwen3, and `temperature` and `top_p` in place of
`recompute`. One token of each row is timed, and `variant` names the fastest settings.
"""
