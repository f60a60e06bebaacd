"""`fxfix.check`: what would go wrong on Ascend, and what fxfix does about it, found out on a CPU."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from fxfix.tools.check.process import Request, run_request
from fxfix.tools.check.result import CheckReport


def check(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic: bool = False,
    backward: bool = False,
    *,
    torch_npu: str | os.PathLike[str] | None = None,
    **options: Any,
) -> CheckReport:
    """Compile `model` with torchair's real converters, with no NPU, and compare `model(*args, **kwargs)` with eager.

    It runs in a process of its own, as torchair patches torch for good. `torch_npu` is a local wheel or an unpacked
    folder, in place of the download on first use. `options` are those of `fxfix.backend`.
    """
    from fxfix.options import Options
    from fxfix.tools.check import (
        pickling,
        subject,  # these import torch, which the command has no need of
    )

    Options.parse(options)
    parcel = pickling.pack((subject.Subject.of(model, args, kwargs), options))
    return run_request(Request(dynamic, backward, os.fspath(torch_npu) if torch_npu else None, parcel=parcel))
