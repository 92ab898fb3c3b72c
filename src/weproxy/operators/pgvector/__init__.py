"""pgvector searches: find them in a query, and restrict each to a shortlist of keys."""
