"""A Postgres proxy that adds word-embedding operations to SQL."""
