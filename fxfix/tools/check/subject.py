"""What is checked: a model and its inputs, given directly, made by a function in a file, or read from an archive."""

import importlib.machinery
import importlib.util
import logging
import sys
import traceback
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxfix.errors import ModelError, first_line, unknown_name
from fxfix.graph.nodes import tensors_in
from fxfix.graph.source import is_framework_file

_FORMS = "(model, args) or (model, args, kwargs)"


@dataclass(frozen=True)
class Subject:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, model: Any, args: Any = (), kwargs: Any = None) -> "Subject":
        """`args` may also be one tensor, or the keyword arguments."""
        if isinstance(args, Mapping) and kwargs is None:
            args, kwargs = (), args
        if isinstance(args, torch.Tensor):
            args = (args,)
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        if not callable(model):
            raise ModelError(f"The model must be a module or a function, not {type(model).__name__}.")
        if not isinstance(args, list | tuple) or not isinstance(kwargs or {}, Mapping):
            kinds = f"{type(args).__name__} and {type(kwargs).__name__}"
            raise ModelError(f"The model's args must be a tuple and its kwargs a dict, not {kinds}.")
        model = getattr(model, "_orig_mod", model)  # it was given compiled
        subject = cls(model, tuple(args), dict(kwargs or {}))
        for tensor in tensors_in([subject.args, subject.kwargs, subject.parameters, subject.buffers]):
            if tensor.device.type != "cpu":
                raise ModelError(f"A check runs on the CPU, but a tensor is on {tensor.device}. Move it with .cpu().")
        return subject

    @property
    def parameters(self) -> list[torch.Tensor]:
        return list(self._module.parameters())

    @property
    def buffers(self) -> list[torch.Tensor]:
        return list(self._module.buffers())

    @property
    def _module(self) -> torch.nn.Module:
        owner = getattr(self.model, "__self__", self.model)
        return owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()


def split_location(location: str) -> tuple[Path, str]:
    file, colon, function = location.rpartition(":")
    if not colon or Path(location).is_file():
        file, function = location, ""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ModelError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    if path.suffix.lower() == ".py" and not function:
        raise ModelError(f"Name the function that returns {_FORMS}, as in {path}:build.")
    return path, function.strip()


def load(location: str) -> Subject:
    """From `FILE.py:FUNCTION`, or the path of a `torch.export` archive."""
    path, function = split_location(location)
    return _from_function(path, function) if path.suffix.lower() == ".py" else _from_archive(path)


def _from_function(path: Path, name: str) -> Subject:
    module_name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else "fxfix_checked_file"
    loader = importlib.machinery.SourceFileLoader(module_name, str(path.resolve()))
    spec = importlib.util.spec_from_loader(module_name, loader)
    assert spec and spec.loader
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as for a script, so that it finds its neighbours
    sys.argv = [str(path)]
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ModelError(f"{path} could not be imported: {explained(error)}") from error
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
        raise ModelError(f"{path}: {unknown_name('function', name, own)}")
    try:
        made = function()
    except (Exception, SystemExit) as error:
        raise ModelError(f"{name}() in {path} failed: {explained(error)}") from error
    if not isinstance(made, list | tuple) or len(made) not in (2, 3) or not callable(made[0]):
        parts = f" of {', '.join(type(part).__name__ for part in made)}" if isinstance(made, list | tuple) else ""
        raise ModelError(f"{name}() must return {_FORMS}, but it returned a {type(made).__name__}{parts}.")
    return Subject.of(*made)


def _from_archive(path: Path) -> Subject:
    if not zipfile.is_zipfile(path):
        raise ModelError(f"{path} is not a torch.export archive. Give one, or FILE.py:FUNCTION.")
    logging.disable(logging.WARNING)  # torch logs a traceback for each format that it tries
    try:
        with path.open("rb") as stream:
            program = torch.export.load(stream)
    except Exception as error:
        raise ModelError(f"{path} is not a torch.export archive that this torch reads: {first_line(error)}") from error
    finally:
        logging.disable(logging.NOTSET)
    if program.example_inputs is None:
        raise ModelError(f"{path} holds no example inputs. Load it in a function that returns {_FORMS}.")
    return Subject.of(program, *program.example_inputs)


def explained(error: BaseException) -> str:
    """An error of the user's own code, on one line, with the place in that code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not is_framework_file(frame.filename)]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {first_line(error)}{place}"
