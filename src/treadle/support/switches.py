"""Environment variables that are on or off."""


def is_on(text: str | None) -> bool:
    """By Triton's spellings. Any other text is off, as 0 is."""
    return (text or "").lower() in ("1", "true", "on", "yes", "y")
