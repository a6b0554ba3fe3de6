"""The ground truth: every model's forward and backward pass in plain NumPy.

Shapes follow one legend everywhere, in Python and in CUDA:
B batch, T time, C channels, H heads, N head size, V vocabulary.
"""
