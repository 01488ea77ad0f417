"""The command line: it reads arguments, and shows tables and progress."""
