"""The supervisor's part in training loops: pauses, sleep and weight updates."""
