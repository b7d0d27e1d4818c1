"""The commands. This is the only layer that imports Hydra."""
