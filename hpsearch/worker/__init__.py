"""What runs inside a rank: the only code that imports torch. The controller starts it by name."""
