"""The plain data that passes between the compiler and the runtime."""
