"""Numba kernels: arrays in, arrays out. Callers check shapes and bounds; nothing is checked here."""
