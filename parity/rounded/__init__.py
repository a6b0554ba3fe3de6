"""Ops that round intermediates, restated in NumPy with a `rounding` at each such point.

Their distance from the oracle is what rounding alone costs, and it sets the kernels' bounds.
Without rounding they equal the oracle, and the tests hold them to that.
"""
