"""Presents a step rule as a ``torch.optim.Optimizer``."""
