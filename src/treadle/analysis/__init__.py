"""Facts about a function. Nothing here changes one, or judges what pays."""
