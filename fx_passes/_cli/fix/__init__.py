"""`tensorlike fix`: Python's own parser decides what to convert, and LibCST makes the edit."""
