"""Reading data as a run would, and measuring a model's loss on it."""
