"""Time and concurrency."""
