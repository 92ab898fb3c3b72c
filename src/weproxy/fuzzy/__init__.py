"""Matching names by spelling and meaning together."""
