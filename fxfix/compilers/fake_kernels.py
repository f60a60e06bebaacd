"""Faster fake kernels, with the same output as PyTorch's."""


def install() -> None:
    """Idempotent."""
