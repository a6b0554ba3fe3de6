"""The types with which a file in `parity.ops` declares references, cases, subjects and bugs."""
