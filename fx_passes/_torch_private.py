"""Every use of a private torch API in this package, so that a new torch release changes one file."""
