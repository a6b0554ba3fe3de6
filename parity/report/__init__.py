"""Reports the results of checks on a terminal, as JSON and as an HTML page."""
