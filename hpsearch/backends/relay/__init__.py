"""Runs a launch on nodes that share no file system with this machine. node.py runs there and sends the files back."""
