"""Trace, verify and optimise FX graphs that hold tensorlike's guards."""

__all__: list[str] = []
