"""The immutable types that all other packages share."""
