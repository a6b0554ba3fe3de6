"""RWKV's files: RWKV-LM's and RWKV-X's `.pth`, and flash-linear-attention's folders."""
