"""What every layer may use: numbers as NumPy holds them, host memory, and files."""
