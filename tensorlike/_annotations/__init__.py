"""Reads annotations, ours and jaxtyping's, into patterns."""
