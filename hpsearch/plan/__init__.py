"""Decides which layouts are valid, and which of them fit. Nothing here runs a model or touches a file."""
