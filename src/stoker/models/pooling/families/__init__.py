"""The encoder families: one module for each `model_type`, with underscores for hyphens.

Each has a `Config` for its config.json, the `PREFIX` under which a checkpoint with a head keeps the
rest, and `HEADS`, which matches the tensors of any head. `build` declares the encoder, and
`build_classifier` its head for a sequence or for tokens.
"""
