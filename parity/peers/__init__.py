"""Other implementations, timed beside ours by `gradgate bench --peers`."""
