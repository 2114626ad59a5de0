"""The engine inside another program, which is then its front."""
