"""The gate: its cases, the replay of each op, and the short check before training."""
