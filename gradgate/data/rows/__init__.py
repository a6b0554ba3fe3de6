"""Finding data files, and reading their rows as texts and conversations."""
