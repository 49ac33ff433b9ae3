"""Which layouts are valid, and what each will cost. Nothing here runs a model or touches a file."""
