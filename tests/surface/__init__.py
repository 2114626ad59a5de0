"""The public surface: what the user docs show, and the bits that each model family computes."""
