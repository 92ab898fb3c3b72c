"""The project's own connections to Postgres, and pgvector's binary form."""
