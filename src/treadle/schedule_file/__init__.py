"""Schedule files: versioned TOML that names a kernel's ops by their source, and says when each one runs."""

from treadle.schedule_file.matching import chosen_for, is_for_same_launches, wishes_of, with_valid_lock
from treadle.schedule_file.mistakes import warn_of_impossible_widths
from treadle.schedule_file.reading import read
from treadle.schedule_file.saving import check_destination, save, text_of
from treadle.schedule_file.tables import ScheduleFileError

__all__ = [
    "ScheduleFileError",
    "check_destination",
    "chosen_for",
    "is_for_same_launches",
    "read",
    "save",
    "text_of",
    "warn_of_impossible_widths",
    "wishes_of",
    "with_valid_lock",
]
