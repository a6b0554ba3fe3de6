"""RWKV-LM's and RWKV-X's `.pth` files."""
