"""NPU inductor's real code generator, with its kernels run on a CPU."""
