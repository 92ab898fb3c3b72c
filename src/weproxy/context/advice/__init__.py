"""The advisor: what a column's values are to the spaces, and the rule that follows from that."""
