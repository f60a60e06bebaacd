"""What stands in for CANN and the chip. torch_npu and torchair above it are the real ones."""
