"""The process that computes: the memory plan, the step loop and sampling."""
