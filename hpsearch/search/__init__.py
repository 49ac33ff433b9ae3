"""The search: which layout to try next, what its trial means, and where trials are kept."""
