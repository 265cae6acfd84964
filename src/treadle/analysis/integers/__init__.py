"""What is known of a kernel's integers and pointers. Every fact is proved, with arithmetic that wraps."""
