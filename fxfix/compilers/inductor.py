"""Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfix.compilers.adapter import Job
from fxfix.passes.protocol import Runner


def compile_unchanged(gm: GraphModule, example_inputs: Sequence[Any], job: Job) -> Runner:
    """Exactly what `backend="inductor"` does."""
    inductor = torch._TorchCompileInductorWrapper(job.settings.get("mode"), job.settings.get("options"), None)
    runner: Runner = inductor(gm, example_inputs)
    return runner
