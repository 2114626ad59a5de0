"""JSON Schema: rewriting one into what llguidance enforces, and checking a value against it."""
