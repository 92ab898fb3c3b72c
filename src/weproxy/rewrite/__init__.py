"""Text in, text out: find word operations in SQL, bind them, and write the probes for their arguments. No I/O."""
