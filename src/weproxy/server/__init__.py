"""Connections, TLS, logins and relaying, and the supervisor that runs the workers."""
