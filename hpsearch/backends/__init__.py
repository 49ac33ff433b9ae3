"""Backends run trials on this machine or on a cluster. They know about programs and resources, but not about models."""
