"""The benchmark. It times nothing that has not passed the gate in the same process."""
