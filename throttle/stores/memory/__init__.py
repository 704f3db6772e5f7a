"""Accounts in this process's memory."""
