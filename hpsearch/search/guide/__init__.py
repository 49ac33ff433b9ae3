"""The guided search: models of time and memory that every trial updates, and the choice of the next trial."""
