"""The proxy's copies of the spaces, and the followers that keep them current."""
