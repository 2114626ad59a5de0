"""What a training loop asks of an engine: pauses, sleep and new weights."""
