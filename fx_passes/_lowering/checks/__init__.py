"""The matcher's checks, as straight-line code. It knows no target, and of `_lowering` imports the emitter."""
