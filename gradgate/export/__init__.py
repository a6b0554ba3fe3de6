"""Models and adapters in other tools' formats, written a tensor at a time."""
