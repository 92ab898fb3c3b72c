"""Word operations: bind their calls, probe their arguments, and answer them."""
