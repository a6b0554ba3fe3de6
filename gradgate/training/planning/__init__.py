"""From a run's options to its model, data and sizes, all checked before it starts."""
