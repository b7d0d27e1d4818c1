"""What several agents share, each part beside its own options."""
