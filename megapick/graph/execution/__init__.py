"""Running a program: its schedules, their memory, and its file."""
