"""What works out a statement's hints. The modules here serve both word operations and pgvector searches."""
