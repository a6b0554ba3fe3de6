"""What a run minimises. An objective is a few lines of NumPy on log-probabilities; see base.py."""
