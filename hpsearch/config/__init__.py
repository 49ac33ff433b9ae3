"""Turns the command line and conf/ into validated core types. Only this package imports Hydra."""
