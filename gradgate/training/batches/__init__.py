"""Cutting tokenised data into the batches of each step."""
