"""Find pgvector searches in a query, and restrict each to a shortlist of keys."""
