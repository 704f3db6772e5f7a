"""Accounts in SQLite or PostgreSQL: the Python ledger, run inside a transaction."""
