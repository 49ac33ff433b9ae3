"""Wires the parts together: a file for each action, and the steps that actions share."""
