"""The proxy as a service: a supervisor that owns the ports, and workers that serve the clients."""
