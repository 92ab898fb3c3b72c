"""What the proxy has done, and the SHOW statements that report it."""
