"""The code that runs inside a rank, and the only code that imports torch. The controller starts it by name."""
