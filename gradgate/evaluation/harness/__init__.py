"""gradgate as a model of lm-evaluation-harness. These modules need the extra `lm-eval`."""
