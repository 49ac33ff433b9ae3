"""A file per value of `action`. Each wires the parts together."""
