"""`stoker verify`: compares Stoker with transformers on the user's own weights.

The command line imports only `launcher`, `job` and `report`, which do not import torch.
"""
