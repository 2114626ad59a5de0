"""Which tokens each step computes, and in which blocks. Integers only."""
