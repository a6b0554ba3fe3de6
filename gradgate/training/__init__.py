"""Training: `plan` checks all that was asked for, and `loop` then carries it out."""
