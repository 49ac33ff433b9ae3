"""The guided search: beliefs about time and memory that every trial corrects, and the choice that follows from them."""
