"""Schedule files: versioned TOML that names a kernel's ops by their source, and says when each one runs."""

from treadle.schedule_file.matching import chosen_for, is_for_same_launches, pinned_of
from treadle.schedule_file.mistakes import warn_of_impossible_widths
from treadle.schedule_file.reading import ScheduleFileError, read
from treadle.schedule_file.saving import check_destination, save, text_of

__all__ = [
    "ScheduleFileError", "check_destination", "chosen_for", "is_for_same_launches", "pinned_of", "read", "save",
    "text_of", "warn_of_impossible_widths",
]  # fmt: skip
