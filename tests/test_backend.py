"""`fxfix.backend()`: each inner compiler, the options, and the ways of calling it."""

import contextlib
import copy
import logging
import pickle
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import python, run
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxfix
from fxfix.graph.nodes import calls
from fxfix.simulator import ge

aten = torch.ops.aten


def pool(x):
    return F.avg_pool1d(x, 100, 100, ceil_mode=True)


def signal(length=250, **settings):
    return torch.randn(2, 3, length, **settings)


def recording(graphs):
    def compiler(gm, example_inputs, **settings):
        graphs.append((gm, settings))
        return gm.forward

    return compiler


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(compiler="torchiar"), "Did you mean 'torchair'"),
        (dict(target="A4"), "Unknown chip 'A4'"),
        (dict(target="A2:latest"), "Unknown CANN release"),
        (dict(enable=["avg_pool_strides"]), "Did you mean 'avg_pool_stride'"),
        (dict(disable="window_sum"), "Did you mean 'window_sums'"),
        (dict(enable="window_sums", disable="window_sums"), "in both"),
        (dict(fallback=["aten.sigmod"]), "Did you mean 'aten.sigmoid'"),
        (dict(fallback=["aten.sum.dim"]), "Choose from: .*aten.sum.dim_IntList"),
        (dict(fallback=[torch.sigmoid]), "takes operators"),
        (dict(faults=["avg_pool_stride"]), "use enable="),
        (dict(strickt=True), "Did you mean 'strict'"),
        (dict(verify="yes"), "True or False"),
        (dict(max_trials=-1), "whole number"),
        (dict(compiler_config={}), "CompilerConfig, not dict"),
        (dict(compiler="eager", compiler_config=object()), "is for torchair"),
    ],
)
def test_a_bad_option_is_refused_at_once_with_the_nearest_name(arguments, message):
    with pytest.raises(fxfix.Error, match=message):
        fxfix.backend(**arguments)


def test_a_callable_sees_forward_and_backward_graphs_and_the_users_settings():
    graphs = []
    backend = fxfix.backend(recording(graphs), target="A2")
    torch.compile(pool, backend=backend, options={"level": 3})(signal(requires_grad=True)).sum().backward()
    targets = [{node.target for node in calls(gm.graph)} for gm, _ in graphs]
    assert aten.avg_pool3d.default in targets[0] and aten.avg_pool3d_backward.default in targets[1]
    assert [settings for _, settings in graphs] == [{"options": {"level": 3}}] * 2


def test_a_clean_graph_reaches_the_compiler_unchanged():
    from torch._dynamo.backends.common import aot_autograd

    net, ours, plain = nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), nn.AvgPool1d(63)), [], []
    with torch.no_grad():
        for backend in (fxfix.backend(recording(ours), target="A2"), aot_autograd(fw_compiler=recording(plain))):
            torch.compile(net, backend=backend)(signal())
    assert [gm.code for gm, _ in ours] == [gm.code for gm, _ in plain] != []


def test_auto_is_plain_inductor_with_no_npu_and_no_target():
    backend, x = fxfix.backend(), signal()
    with ge.watch() as graphs:
        torch.testing.assert_close(torch.compile(pool, backend=backend)(x), pool(x))
    assert not graphs and not backend.report.events


def test_auto_is_torchair_for_a_target_and_says_that_it_is_offline():
    result = run(pool, [signal()], compiler="auto")
    assert len(result.graphs) == 1 and "Nothing ran on an NPU" in str(result.report)


def test_the_named_backend_takes_our_options_and_logs_its_events(caplog):
    x = signal()
    with caplog.at_level(logging.INFO, "fxfix"), ge.watch() as graphs:
        actual = torch.compile(pool, backend="fxfix", options={"target": "A2"})(x)
    torch.testing.assert_close(actual, pool(x))
    assert len(graphs) == 1 and "avg_pool_stride" in caplog.text
    with pytest.raises(fxfix.Error, match="Did you mean 'A2'"):
        torch.compile(pool, backend="fxfix", options={"target": "A22"})(x)


def test_torchair_gets_a_copy_of_the_users_config_and_the_mode(torchair, monkeypatch):
    seen, compiler = [], torchair.npu_fx_compiler._NpuFxCompiler
    convert = compiler.__call__
    monkeypatch.setattr(compiler, "__call__", lambda self, *args: seen.append(self.config) or convert(self, *args))
    config = torchair.CompilerConfig()
    config.experimental_config.keep_inference_input_mutations = True
    backend = fxfix.backend("torchair", target="A2", compiler_config=config)
    x = signal()
    torch.compile(lambda x: pool(x.mul_(2)), backend=backend, mode="max-autotune")(x)
    assert seen[0] is not config and seen[0].experimental_config.keep_inference_input_mutations
    with pytest.raises(fxfix.Error, match="no mode 'fastest'"):
        torch.compile(pool, backend=backend, mode="fastest")(x)


def test_graph_capture_takes_the_aclnn_route(torchair, monkeypatch):
    """npugraph_ex cannot be imported without a device, so torchair's own module of the same shape takes its place."""
    config = torchair.CompilerConfig()
    try:
        config.mode = "npugraph_ex"
    except ValueError:
        pytest.skip("this torchair has no graph capture")
    monkeypatch.setitem(sys.modules, "npugraph_ex", torchair)
    monkeypatch.setitem(sys.modules, "npugraph_ex.npu_fx_compiler", torchair.npu_fx_compiler)
    assert run(pool, [signal()], compiler="npugraph_ex").faults == set()
    assert run(pool, [signal()], compiler="npugraph_ex", target="310P3").faults == {"avg_pool_stride"}


def test_a_missing_compiler_or_a_moved_hook_is_a_clear_error(torchair, monkeypatch):
    monkeypatch.setitem(sys.modules, "npugraph_ex", None)
    with pytest.raises(fxfix.Error, match="Could not import npugraph_ex, which comes with torch_npu"):
        run(pool, [signal()], compiler="npugraph_ex")
    monkeypatch.setitem(sys.modules, "torchair.npu_fx_compiler", types.ModuleType("npu_fx_compiler"))
    with pytest.raises(fxfix.Error, match="npu_fx_compiler.get_compiler, which this version does not have"):
        run(pool, [signal()])


@pytest.mark.slow
@pytest.mark.parametrize("first", ["import fxfix.backend", "from fxfix.backend import Backend", "import fxfix.testing"])
def test_the_package_imports_no_torch_and_backend_stays_a_function(first):
    python(f"""
        import sys, fxfix, fxfix.cli
        assert "torch" not in sys.modules
        {first}
        assert fxfix.backend("eager").report.events == []
    """)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_compiled_model_can_be_copied(duplicate):
    model, x = torch.compile(nn.AvgPool1d(100), backend=fxfix.backend(target="A2:8.5.0")), signal()
    expected = model(x)
    with ge.watch():
        torch.testing.assert_close(duplicate(model)(x), expected)


def cond(x):
    return torch.cond(x.sum() > 0, lambda x: pool(x).sin(), lambda x: pool(x * 2), (x.cos(),)) + 1


def checkpointed(x):
    return checkpoint(lambda x: pool(x.sin()).sigmoid().cos(), x, use_reentrant=False) * 2


def autocasting(x, weight):
    with torch.autocast("cpu", torch.bfloat16):
        return pool(F.conv1d(x, weight)).sigmoid() @ x[0, :, :3].t()


@pytest.mark.slow
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("compiler", ["torchair", "eager"])
def test_cond_checkpointing_and_autocast(compiler, verify):
    options = dict(compiler=compiler, target="310P", verify=verify, whole=False, fallback=["aten.sigmoid"])
    assert "avg_pool_stride" in run(cond, [signal().abs()], [-signal().abs()], **options).faults
    assert "avg_pool_stride" in run(checkpointed, [signal(requires_grad=True)], **options).faults
    inputs = [signal(requires_grad=True), torch.randn(4, 3, 1)]
    assert "avg_pool_stride" in run(autocasting, inputs, **options).faults


def test_two_threads_compile_and_recover_at_once():
    def refuse(graph):
        if any(op.type == "Sigmoid" for op in graph.ge):
            raise RuntimeError("internal error")

    barrier = threading.Barrier(2, timeout=120)
    # With any backend, an older torch fails if a first backward meets another thread's compile.
    is_thread_safe = hasattr(torch._dynamo.utils, "_metrics_context_tls")
    backward_lock = contextlib.nullcontext() if is_thread_safe else threading.Lock()

    def work(function):
        backend = fxfix.backend(target="A2", verify=True)
        x = signal(requires_grad=True)
        barrier.wait()
        results = torch.compile(function, backend=backend)(x), function(x)
        barrier.wait()
        with backward_lock:
            torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])
        return sorted(event.kind for event in backend.report.events)

    functions = (lambda x: pool(x).sigmoid().sin(), lambda x: pool(x.cos().sigmoid()))
    with ge.watch(refuse), ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, functions)) == [["cured", "cured", "outside"]] * 2
