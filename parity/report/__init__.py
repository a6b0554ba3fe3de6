"""What the gate found, on a terminal, as JSON and as a page."""
