"""Per trainer: how to start a trial on it, and how to read what came of it."""
