"""Contexts: how a column's values get their vectors."""
