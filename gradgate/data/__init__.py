"""From a data file's rows to token ids and the positions among them that are trained."""
