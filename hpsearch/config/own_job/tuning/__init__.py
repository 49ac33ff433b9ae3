"""Reads jobs of transformers' Trainer, and of the tools that are built on it."""
