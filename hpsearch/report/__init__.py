"""What the user sees: the results folder, its files and the terminal."""
