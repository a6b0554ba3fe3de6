"""The parts of a training run. `stages` joins them: resolving options, planning and running."""
