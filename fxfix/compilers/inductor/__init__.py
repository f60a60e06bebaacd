"""Inductor: its own `compile_fx` drives AOTAutograd, and fxfix steps in where each ATen graph is compiled."""

from fxfix.compilers.inductor.entry import compile_graph, compile_unchanged

__all__ = ["compile_graph", "compile_unchanged"]
