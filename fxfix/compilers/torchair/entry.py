"""torchair and npugraph_ex.

Their own backend drives AOTAutograd, which keeps frozen parameters, gears and input mutation working. fxfix steps in
where that backend asks for a compiler, and so sees whole forward and backward graphs.
"""

import copy
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxfix.compilers.adapter import Job, boxed, unboxed
from fxfix.compilers.torchair import avg_pool3d
from fxfix.compilers.torchair.conversion import Conversions
from fxfix.compilers.torchair.gears import Gears
from fxfix.errors import CompilerUnavailable, OptionError, unknown_name
from fxfix.options import AVG_POOL3D_CONVERTER, OPTION_NAMES, Options
from fxfix.passes.protocol import Compiler, Runner
from fxfix.patterns.fault import ACLNN, GE, GeOp
from fxfix.private import hooked, private
from fxfix.simulator import front_end, wheel

_GE_MODE = "max-autotune"


class CaptureCompiler(Compiler):
    """Graph capture, which replays eager kernels and has no converters."""

    builds_graphs = fails_late = True

    def __init__(self, inner: Any) -> None:
        super().__init__(frozenset({ACLNN}))
        self._inner = inner

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Runner:
        return unboxed(self._inner(gm, list(example_inputs)))


class GeCompiler(Compiler):
    """torchair's graph mode. Without an `inner` compiler it only answers questions."""

    builds_graphs = fails_late = True
    refuses_operators = True

    def __init__(self, conversions: Conversions, inner: Any = None, gears: Gears | None = None) -> None:
        super().__init__(frozenset({GE}))
        self._conversions, self._inner, self._gears = conversions, inner, gears

    def refusal(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        return self._conversions.verdict(op, args, kwargs).refusal

    def lowered(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[GeOp] | None:
        return self._conversions.verdict(op, args, kwargs).lowered

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Runner:
        if self._gears:
            self._gears.pass_on(example_inputs)
        return unboxed(self._inner(gm, list(example_inputs)))


class _Interposed:
    """Takes the place of torchair's compiler, and forwards everything else to it."""

    def __init__(self, inner: Any, config: Any, job: Job) -> None:
        self._inner, self._job = inner, job
        self._conversions = Conversions(copy_config(config)) if config.mode.value == _GE_MODE else None

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Runner:
        compiler: Compiler = CaptureCompiler(self._inner)
        if self._conversions:
            compiler = GeCompiler(self._conversions, self._inner, Gears(example_inputs, self._job.recorder))
        runner = self._job.handler()(gm, example_inputs, compiler)
        # torchair's joint mode calls the result itself, unboxed.
        joint = getattr(self._inner.config.experimental_config, "aot_config_enable_joint_graph", False)
        return runner if joint else boxed(runner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def load(name: str, options: Options) -> Any:
    """The package that is imported or importable, or else the offline front end if it is already unpacked."""
    if name not in sys.modules and "torch_npu" not in sys.modules and importlib.util.find_spec(name) is None:
        root = wheel.find() if name == "torchair" and options.target else None
        if root is None:
            offer = (
                " With no NPU, give a target, such as target='A2', and run `fxfix check` once to unpack the offline"
                " front end: nothing is downloaded inside torch.compile."
            )
            raise CompilerUnavailable(
                f"{name} is not installed. It comes with torch_npu.{offer * (name == 'torchair')}"
            )
        front_end.load(root)
    try:
        package = importlib.import_module(name)
    except ImportError as error:
        raise CompilerUnavailable(f"Could not import {name}, which comes with torch_npu: {error}.") from error
    if name == "torchair" and AVG_POOL3D_CONVERTER in options.enable:
        avg_pool3d.register_converters(package)
    return package


def copy_config(config: Any) -> Any:
    """torchair writes to its config. The user's own passes are shared, as they may keep state."""
    passes: Iterator[Any] = (getattr(config, f"post_grad_custom_{when}_pass", None) for when in ("pre", "post"))
    return copy.deepcopy(config, {id(option.value): option.value for option in passes if hasattr(option, "value")})


def config_for(name: str, options: Options) -> Any:
    """A copy of the user's config, or a new one."""
    package = load(name, options)
    return package.CompilerConfig() if options.compiler_config is None else copy_config(options.compiler_config)


def advisor(config: Any) -> Compiler:
    """A compiler that only answers questions."""
    return (
        GeCompiler(Conversions(copy_config(config))) if config.mode.value == _GE_MODE else Compiler(frozenset({ACLNN}))
    )


def compile_graph(gm: GraphModule, example_inputs: Sequence[Any], job: Job) -> Runner:
    name = "npugraph_ex" if job.options.compiler == "npugraph_ex" else "torchair"
    package, config = load(name, job.options), config_for(name, job.options)
    if name == "torchair" and front_end.is_offline():
        job.recorder.note(front_end.NOTE)
    if name == "npugraph_ex":
        config.mode = "npugraph_ex"
    elif "mode" in job.settings:
        try:
            config.mode = job.settings["mode"]
        except ValueError as error:
            raise OptionError(f"torchair has no mode {job.settings['mode']!r}: {error}") from error
    backend = private(package, "get_npu_backend")(compiler_config=config)
    settings = _settings_for(backend, job.settings)

    def get_compiler(original: Any, compiler_config: Any) -> _Interposed:
        return _Interposed(original(compiler_config), compiler_config, job)

    with hooked(importlib.import_module(f"{name}.npu_fx_compiler"), "get_compiler", get_compiler):
        runner: Runner = backend(gm, list(example_inputs), **settings)
    return runner


def _settings_for(backend: Any, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(backend).parameters.values()):
        return settings
    for name in settings.get("options", ()):  # an older torchair has no options but its config
        raise unknown_name("option", name, OPTION_NAMES)
    return {}
