"""The search: which layout to try next, how to judge its trial, and where trials are stored."""
