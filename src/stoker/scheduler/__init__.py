"""The scheduler: which tokens each step computes, and in which KV cache blocks.

It works on integers and holds no tensor. Only this package changes a `Sequence`. The model runner
gets a `SchedulerOutput` and returns a `ModelRunnerOutput`; both are in `output.py`.
"""
