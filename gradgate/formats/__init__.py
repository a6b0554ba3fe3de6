"""The files that gradgate reads and writes, one format a module."""
