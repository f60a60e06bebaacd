"""What stands in for CANN and the chip. torch_npu and torchair above it are the real ones.

This module imports no torch, so that any report can ask whether its NPU was simulated.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxfix.simulator.loader import Simulation

NOTE = (
    "Nothing ran on an NPU: the real torch_npu and torchair ran over fxfix's simulator, "
    "which follows the vendor's documents and computes on the CPU."
)
current: "Simulation | None" = None


def is_active() -> bool:
    """Has `fxfix.simulate` given this process a simulated NPU?"""
    return current is not None
