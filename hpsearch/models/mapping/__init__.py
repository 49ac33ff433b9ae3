"""Maps a model that has no file of its own to blocks, from its modules and weight shapes."""
