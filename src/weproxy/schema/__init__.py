"""The schema `weproxy`: its SQL, and what the commands change in it."""
