"""The tracer behind `fx_passes.trace`. docs/tracing.md says what it promises, and how it works."""
