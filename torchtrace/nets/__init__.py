"""Networks: their features, bodies and normalisers, and calling them on explicit weights."""
