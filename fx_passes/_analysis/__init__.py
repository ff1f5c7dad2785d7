"""What a graph computes, as far as guards and fake tensors can tell without data."""
