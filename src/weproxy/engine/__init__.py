"""Carries a statement from binding through probes and searches to its hints."""
