"""One op a file, forward beside backward.

A backward takes the output's gradient, then what it needs from the forward pass, and returns
the inputs' gradients in argument order. The gradient of `x` is `dx`. Ops keep their inputs' dtype.
"""
