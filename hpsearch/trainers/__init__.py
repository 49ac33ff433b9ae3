"""Each trainer has a folder here, with the layouts that it accepts, its launch files, and how its trials run."""
