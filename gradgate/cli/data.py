"""`gradgate data`."""


def data() -> None:
    """Show which tokens of a data file will be trained."""
