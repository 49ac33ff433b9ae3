"""hpsearch finds the fastest way to lay out an LLM training job. Its interface: the command line, and api."""
