"""Whole runs: the config, building the parts, the loop, logs and checkpoints."""
