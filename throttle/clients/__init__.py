"""Limits for all that an HTTP client sends. Import the module that is named after your client."""
