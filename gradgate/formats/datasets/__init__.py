"""Files of rows or of tokens, one format a module."""
