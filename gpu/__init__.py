"""The models as CUDA kernels, and the runtimes that run them on a GPU or emulate one.

A model's code computes nothing. It records its ops into a `Program`, which then gets memory and is
replayed as one graph, or run op by op for the gate to check.
"""
