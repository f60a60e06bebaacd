"""Give values to the operators that torch_npu runs.

torch_npu's own kernel runs first, so its checks, its errors and its results' shapes and dtypes are real. If it called
CANN, which computes nothing here, the results are then filled in from the CPU. If it only called other operators,
those have been filled in already.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from fxfix.simulator import kernels, values
from fxfix.simulator.kernels import CPU_FALLBACK, KernelCall, Running, thread
from fxfix.simulator.memory import CPU, on_host, to_device
from fxfix.simulator.seeding import Draw
from fxfix.simulator.values import NotModelled

_NPU = "PrivateUse1"
_COMPOSITE = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# These allocate, or ask about a tensor, and call no kernel.
_NEEDS_NO_VALUES = re.compile(
    r"::(_?empty|new_empty|unsafe_empty|resize|set_|is_|record_stream|_?pin_memory|_reshape_alias|_has_|get_|"
    r"_copy_from|_to_copy|contiguous|npu_change_data_ptr|_fused_sdp_choice|_npu_storage)"
)
_OVERWRITES = ("aten::copy_", "aten::fill_", "aten::zero_")
_READS = ("aten::_local_scalar_dense", "aten::equal", "aten::allclose")
_TRACED = (FakeTensor, FunctionalTensor)
_NUMBERS = (int, float, complex)

_C: Any = torch._C
_keys = _C.DispatchKeySet
_PLAIN_DISPATCH = (
    _keys(_C.DispatchKey.BackendSelect) | _keys(_C.DispatchKey.ADInplaceOrView),
    _keys(_C.DispatchKey.AutocastCPU) | _keys(_C.DispatchKey.AutocastPrivateUse1),
)


class _ValuesNeeded(Exception):
    """torch_npu wants to read what a kernel has not computed, so the rest of its code cannot run."""


class _Operator:
    """One operator's kernel for NPU tensors."""

    def __init__(self, op: OpOverload, family: str) -> None:
        self.op, self.family = op, family
        self.falls_back = not any(_has_kernel(op.name(), key) for key in (_NPU, *_COMPOSITE))
        self.original = torch.library.get_kernel(op, _NPU)
        self.is_prepared = False

    def prepare(self) -> None:
        """Left to the first call, as most of the operators are never called."""
        op, schema = self.op, self.op._schema
        parameters = list(enumerate(schema.arguments))
        self.name = str(op)
        self.written = [(i, p.name) for i, p in parameters if p.alias_info and p.alias_info.is_write]
        self.tensor_places = [i for i, p in parameters if str(p.type) == "Tensor" and not p.kwarg_only]
        # Pooling kernels keep their indices in int32, where the CPU's backward wants int64.
        self.indices_place = next((i for i, p in parameters if p.name == "indices" and "_backward" in self.name), None)
        self.takes_numbers = _C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
        self.overwrites, self.reads = schema.name in _OVERWRITES, schema.name in _READS
        self.sized_by_values = torch.Tag.dynamic_output_shape in op.tags
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags or "Generator" in str(schema)
        self.may_be_random = self.is_random or op.namespace == "npu"
        self.has_cpu_kernel = any(_has_kernel(op.name(), key) for key in ("CPU", *_COMPOSITE))
        self.is_prepared = True

    def __call__(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_prepared:
            self.prepare()
        caller = thread.running
        if caller and caller.written and caller.originals is None:
            caller.originals = [on_host(tensor).clone() for tensor in caller.written]
        is_traced = any(isinstance(each, _TRACED) for each in args)
        if self.falls_back and not is_traced:
            kernels.record(KernelCall(CPU_FALLBACK, self.name))
        if is_traced or (caller and caller.lacks_values):
            if not is_traced and self._reads_values(args):
                raise _ValuesNeeded
            nothing_to_compute = Running(caller.name if caller else self.name, [])
            nothing_to_compute.lacks_values = True
            return self._run(nothing_to_compute, keys, self._boxed(args), kwargs)
        if self.falls_back:  # torch_npu copies the tensors and calls the CPU's kernel itself
            return self._run(None, keys, self._boxed(args), kwargs)
        return self._run_with_values(caller, keys, args, kwargs)

    def _reads_values(self, args: Sequence[Any]) -> bool:
        copies_to_host = self.overwrites and args[0].is_cpu
        return self.reads or self.falls_back or self.sized_by_values or copies_to_host

    def _run(self, running: Running | None, keys: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        caller, thread.running = thread.running, running
        try:
            return self.original.call_boxed(keys, *args, **kwargs)
        except RuntimeError:
            if interruption := thread.interruption:
                thread.interruption = None
                raise interruption from None
            raise
        finally:
            thread.running = caller

    def _run_with_values(self, caller: Running | None, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written = self._written(args, kwargs)
        running = Running(caller.name if caller else self.name, [] if self.overwrites else written)
        boxed = self._boxed(args)
        running.lacks_values = boxed is not args  # a boxed number may have been rounded
        draw = Draw([*args, *kwargs.values()]) if self.may_be_random else None
        try:
            result = self._run(running, keys, boxed, kwargs)
        except _ValuesNeeded:
            result = NotImplemented
        if not running.lacks_values:
            return result
        with _C._ForceDispatchKeyGuard(*_PLAIN_DISPATCH), torch.no_grad():
            if running.originals:
                for tensor, original in zip(written, running.originals, strict=True):
                    if tensor.shape == original.shape and 0 not in tensor.stride():
                        on_host(tensor).copy_(original)
            try:
                with draw.on_cpu(self.is_random) if draw else contextlib.nullcontext():
                    computed = self._compute(args if self.takes_numbers else boxed, kwargs, running, result)
            except NotModelled:
                if not caller or result is NotImplemented:
                    raise
                caller.lacks_values = True  # the values of the whole may be known
                return result
            if result is NotImplemented:
                return _as_results(self.op, computed, args, kwargs)
            return self._filled(result, computed, written, running.sized_by_values or self.sized_by_values)

    def _written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if not self.written:
            return []
        return list(_tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in self.written]))

    def _boxed(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Python is handed a wrapped number as a plain one, and a boxed call wants a tensor of the result's dtype."""
        for place in self.tensor_places:
            if place < len(args) and isinstance(number := args[place], _NUMBERS):
                tensors = [each for each in args if isinstance(each, torch.Tensor)]
                like = next((each for each in tensors if each.dtype != torch.bool), False)
                exact = torch.scalar_tensor(number, dtype=_widest(number), device=CPU)
                args = (*args[:place], exact.to(torch.result_type(like, number)), *args[place + 1 :])
        return args

    def _compute(self, args: Sequence[Any], kwargs: dict[str, Any], running: Running, result: Any) -> Any:
        reference = values.values_for(self.op, self.family)
        if not reference and not self.has_cpu_kernel:
            raise _no_values(self.op)
        host_args = [_on_host(each) for each in args]
        host_kwargs = {name: _on_host(each) for name, each in kwargs.items()}
        if not reference and self.indices_place is not None and host_args[self.indices_place].dtype == torch.int32:
            host_args[self.indices_place] = host_args[self.indices_place].long()
        # A view of the device's memory cannot grow, and the CPU may want another size than torch_npu gave.
        outs = {name: kwargs[name] for _, name in self.written if isinstance(kwargs.get(name), torch.Tensor)}
        outs = {} if reference else outs
        host_kwargs.update({name: torch.empty(0, dtype=out.dtype, device=CPU) for name, out in outs.items()})
        caller, thread.running = thread.running, None
        try:
            computed = (reference or self.op)(*host_args, **host_kwargs)
        except NotModelled:
            raise
        except NotImplementedError as error:
            if reference or (computed := self._in_wider_dtypes(host_args, host_kwargs)) is NotImplemented:
                raise _no_values(self.op, f" with these arguments ({str(error).partition('. ')[0]})") from error
        finally:
            thread.running = caller
        for name, out in outs.items():
            self._fill(out, host_kwargs[name], running.sized_by_values or self.sized_by_values or not out.numel())
        return computed

    def _in_wider_dtypes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The chip has kernels for some dtypes that the CPU lacks, such as half in an FFT or bool in `abs`."""
        wide_args, wide_kwargs = [_widened(each) for each in args], {k: _widened(v) for k, v in kwargs.items()}
        try:
            computed = self.op(*wide_args, **wide_kwargs)
        except NotImplementedError:
            return NotImplemented
        for narrow, wide in zip(self._written(args, kwargs), self._written(wide_args, wide_kwargs), strict=True):
            (narrow if narrow.numel() else narrow.resize_(wide.shape)).copy_(wide)
        return computed

    def _filled(self, result: Any, computed: Any, written: Sequence[torch.Tensor], may_resize: bool) -> Any:
        """Copy the values into torch_npu's results. One that the values leave out has no meaning, and is zeroed."""
        if isinstance(result, torch.Tensor):
            if not any(result is each for each in written):
                self._fill(result, computed[0] if isinstance(computed, list | tuple) else computed, may_resize)
            return result
        if isinstance(result, list | tuple):
            parts = [*(computed if isinstance(computed, list | tuple) else [computed]), *[None] * len(result)]
            return type(result)(self._filled(*pair, written, may_resize) for pair in zip(result, parts, strict=False))
        return result if result is None or computed is None else computed

    def _fill(self, result: torch.Tensor, value: torch.Tensor | None, may_resize: bool) -> None:
        if value is not None and result.shape != value.shape:
            if may_resize:
                result.resize_(value.shape)
            elif result.numel() == value.numel():
                value = value.reshape(result.shape)
            elif not result.numel() or not value.numel() or (result.shape == (1,) and self.op.namespace == "npu"):
                value = None  # one side or the other has a placeholder for what only its backward reads
            else:
                raise NotModelled(
                    f"torch_npu gives {self.name} a result of shape {list(result.shape)}, but the values that "
                    f"fxfix's simulator has for it have shape {list(value.shape)}."
                )
        if value is None:
            on_host(result).zero_()
        else:
            on_host(result).copy_(value)


def _no_values(op: OpOverload, detail: str = "") -> NotModelled:
    return NotModelled(
        f"fxfix's simulator has no values for {op}{detail}. Give it a function of CPU tensors, with the "
        f"operator's own arguments: fxfix.simulate().add_values(torch.ops.{op}, function)."
    )


def _has_kernel(name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(name, key))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)


def _widest(number: complex) -> torch.dtype:
    if isinstance(number, int):
        return torch.int64 if number < 2**63 else torch.uint64
    return torch.float64 if isinstance(number, float) else torch.complex128


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_widened(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point() or value.is_complex():
        return value.to(torch.complex128 if value.is_complex() else torch.float64)
    return value.long()


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return on_host(value)
    if isinstance(value, list):
        return [_on_host(each) for each in value]
    if isinstance(value, torch.device):
        return CPU
    return None if isinstance(value, torch.Generator) else value


def _as_results(op: OpOverload, computed: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Values as results on the NPU, where torch_npu has allocated none. An alias is the argument itself."""
    schema = op._schema
    given = {**dict(zip((p.name for p in schema.arguments), args, strict=False)), **kwargs}
    aliases = {str(p.alias_info.before_set): given.get(p.name) for p in schema.arguments if p.alias_info}
    parts = [computed] if len(schema.returns) == 1 else computed or [None] * len(schema.returns)
    results = [
        aliases[str(returned.alias_info.before_set)] if returned.alias_info else _to_device(part)
        for returned, part in zip(schema.returns, parts, strict=False)
    ]
    return results[0] if len(results) == 1 else tuple(results) or None


def _to_device(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_to_device, value))
    return to_device(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


_hooked: set[OpOverload] = set()


def _register(op: OpOverload, run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _C.DisableTorchFunction():
            return run(keys, args, kwargs)

    kernels.hidden_from_dynamo(kernel)
    _library(op.namespace).impl(op, kernel, _NPU, with_keyset=True, allow_override=True)
    _hooked.add(op)


def install(family: str) -> None:
    """Put a kernel in front of each of torch_npu's, and of each operator that it would move to the CPU."""
    for name in _C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        if namespace not in ("aten", "npu", "atb") or _NEEDS_NO_VALUES.search(name):
            continue
        if not _has_kernel(name, _NPU):
            if not _has_kernel(name, "CPU") or any(_has_kernel(name, key) for key in _COMPOSITE):
                continue
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
        if op is None or op.is_view:
            continue
        # ATB is a library apart from CANN, and nothing stands in for it.
        _register(op, functools.partial(_from_values_alone, op) if namespace == "atb" else _Operator(op, family))


def add_values(op: OpOverload, function: Callable[..., Any], family: str) -> None:
    values.register(op, function)
    if _has_kernel(op.name(), _NPU) and op in _hooked:
        return
    if _has_kernel(op.name(), _NPU):
        _register(op, _Operator(op, family))
    else:
        _register(op, functools.partial(_from_values_alone, op))


def _from_values_alone(op: OpOverload, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For an operator whose NPU kernel is in a package that is not loaded here."""
    function = values.values_for(op)
    if not function:
        raise _no_values(op)
    with _C._ForceDispatchKeyGuard(*_PLAIN_DISPATCH), torch.no_grad():
        computed = function(*map(_on_host, args), **{name: _on_host(each) for name, each in kwargs.items()})
        return _as_results(op, computed, args, kwargs)
