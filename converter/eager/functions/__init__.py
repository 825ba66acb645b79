"""The functions on tensors, by family, with PyTorch's names."""
