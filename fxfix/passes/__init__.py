"""Mechanism: each pass takes one ATen graph. A compiler is known here only through `protocol.Compiler`."""
