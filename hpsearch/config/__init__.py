"""From the command line and conf/ to validated core types. Only this package sees Hydra."""
