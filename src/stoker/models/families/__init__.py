"""One module for each `model_type`, with a `Config` and a `build`."""
