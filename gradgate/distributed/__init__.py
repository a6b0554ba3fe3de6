"""Training on several ranks. The first runs the trainer, and all take its steps together."""
