"""Decides who answers a call, and says why. Pure functions, no I/O."""
