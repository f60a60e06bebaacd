"""Operators written in others, where PyTorch has no decomposition, or a wrong or wasteful one. A file a family."""
