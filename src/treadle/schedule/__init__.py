"""Who does what, and when. A policy proposes a schedule, the checker proves it legal, and the expander makes it."""
