"""RWKV-7 and RWKV-X, put together from the ops. Start reading at `model.py`.

A layer gets its weights as `p`, by their names without the block's prefix, and returns their
gradients under the same names.
"""
