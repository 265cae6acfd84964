"""Schedule files: versioned TOML that names a kernel's ops by their source, and says when each one runs."""

from treadle.schedule_file.matching import chosen_for, pinned_of
from treadle.schedule_file.reading import ScheduleFileError, read
from treadle.schedule_file.writing import text_of

__all__ = ["ScheduleFileError", "chosen_for", "pinned_of", "read", "text_of"]
