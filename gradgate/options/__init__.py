"""Options, each declared once for its flag, its TOML key, its keyword and the reference.

Nothing heavy is imported here, since `--help` needs it.
"""
