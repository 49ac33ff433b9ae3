"""hpsearch finds the fastest way to lay out an LLM training job. Its interface is the command line."""
