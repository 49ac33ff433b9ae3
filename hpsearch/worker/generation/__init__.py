"""Generation with a KV cache, under TP and PP: the built-in engine of the inference search."""
