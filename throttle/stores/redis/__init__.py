"""Accounts in Redis or Valkey: the ledger's Lua copy, run on the server."""
