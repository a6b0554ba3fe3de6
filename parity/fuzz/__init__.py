"""Gradient fuzzing: random ops and models against the oracle, and the oracle against itself."""
