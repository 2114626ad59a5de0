"""The processes that compute: the weight holder, and the workers that it forks.

`engine_core.py` has the step loop, which gives the scheduler's batches to `model_runner.py`.
"""
