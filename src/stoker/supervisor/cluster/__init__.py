"""Ranks on the machines of a Ray cluster. Ray only places them: all else is ours."""
