"""RWKV-7 and RWKV-X as recorded ops.

A layer includes its norm and its residual connection. `forward` keeps what `backward` needs;
keeping costs nothing, since a temporary's memory is reused after the last op that touches it.
"""
