"""Text in, text out: read SQL, resolve its names, and edit it. No I/O."""
