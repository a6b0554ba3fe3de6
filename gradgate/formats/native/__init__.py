"""The files that gradgate itself defines: checkpoints, run folders and fuzzed cases."""
