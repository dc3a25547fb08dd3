"""Task persistence in SQLite or PostgreSQL."""
