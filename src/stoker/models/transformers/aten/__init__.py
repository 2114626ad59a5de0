"""ATen operators on symbolic tensors. Importing this package registers them.

Each function takes the operator, and then its arguments as ATen's schema has them.
"""

from stoker.models.transformers.aten import arithmetic, indexing, movement, reductions

__all__ = ["arithmetic", "indexing", "movement", "reductions"]
