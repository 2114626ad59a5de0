"""JSON Schema: rewriting a schema into what llguidance enforces, and validating outputs.

`reader` turns a schema into a `formula`, `solver` reduces that to shapes, and `rewrite` writes the
shapes as a simpler schema. Whatever that cannot express is left to `validation`.
"""
