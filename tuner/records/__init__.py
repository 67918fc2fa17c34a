"""The tuning database, and the report on it."""
