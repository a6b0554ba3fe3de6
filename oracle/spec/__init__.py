"""What all back ends agree on: sizes, parameter names, batches and the engine protocol.

There is no model maths here. It is the only part of `oracle` that `gpu` may import.
"""
