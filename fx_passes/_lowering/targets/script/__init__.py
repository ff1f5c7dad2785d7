"""Lowering for TorchScript. It imports what the targets share, and no other target."""
