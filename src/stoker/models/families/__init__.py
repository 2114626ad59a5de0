"""The model families: one module for each `model_type`.

Each has a `Config` for its config.json, a `build` function that declares the model, and a
`NUMERICS_VERSION`, to increment when a change to the module changes any computed bit.
"""
