"""Trials under Accelerate and DeepSpeed: the real Trainer and TRL trainers, PPO, and DeepSpeed's pipeline."""
