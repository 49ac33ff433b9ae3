# transformers' Trainer under DDP or FSDP2, which runs the same models as the built-in engine.
like: torch
name: Accelerate
frameworks: [accelerate]
widens_sharded_weights: true
