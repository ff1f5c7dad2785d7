"""Lowering for `torch.onnx.export`. `operators` imports onnxscript, so it is loaded on first use."""
