"""Checks a user's own kernel against the oracle: the engine of `gradgate.check`."""
