"""Mutation testing: the gate runs on mechanically changed kernels, and must fail on them."""

from gradgate.parity.mutants.run import run_mutants

__all__ = ["run_mutants"]
