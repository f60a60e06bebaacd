"""What the vendor documents that its kernels take, as data, and the questions asked of it. It imports no torch."""
