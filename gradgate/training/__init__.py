"""The parts of a run: `planning` checks a `config`, and `loop` then carries it out."""
