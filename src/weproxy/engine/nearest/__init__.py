"""Work out the shortlists of the pgvector searches in a statement."""
