"""Picks out the client messages that concern weproxy, and sees each statement through."""
