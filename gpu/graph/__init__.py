"""Programs: recording ops, placing their temporaries, and replaying them as CUDA graphs."""
