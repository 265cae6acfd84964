"""What every layer may use: numbers as NumPy holds them, host memory, files, and other processes."""
