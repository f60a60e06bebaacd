"""`fxfix selftest`, on a few faults."""

import dataclasses
import json
import os
import signal
import time

import pytest
import torch
from commands import fxfix_command
from torch.utils._pytree import tree_map_only

from fxfix import Fault, Scope, Target
from fxfix.cli import main
from fxfix.patterns import catalogue
from fxfix.patterns.faults.average_pooling import AVG_POOL_HALF_PADDING
from fxfix.simulator import wheel
from fxfix.tools.machine import Machine
from fxfix.tools.processes import NoAnswer, call_forked, call_fresh
from fxfix.tools.selftest import example_run, verdicts


def test_offline_it_tells_what_it_saw_from_what_it_models_and_cannot_see():
    names = ["avg_pool_unconverted", "avg_pool_half_padding", "unfold_backward_size"]
    status, output, progress = fxfix_command("selftest", *names, "--json")
    found = json.loads(output)
    assert status == 0 and found["offline"] and "nothing ran on an NPU" in found["notes"][0]
    results = {result["fault"]: result for result in found["results"]}
    assert [(r["presence"], r["plain"]["outcome"], r["cured"]["route"], r["verdict"]) for r in results.values()] == [
        ("present", "error", "ge", "right"),
        ("modelled", "wrong", "ge", "right"),
        ("cannot be seen offline", "not run", "aclnn", "right"),
    ]
    assert all(results["avg_pool_half_padding"][run]["call_seconds"] > 0 for run in ("plain", "cured"))
    assert all(f"] {name} 1" in progress for name in names)


@pytest.fixture
def command(monkeypatch, capsys):
    """The command, with its trials in this process."""

    def run(*arguments):
        return main(["selftest", *arguments]), "".join(capsys.readouterr())

    monkeypatch.setattr(example_run, "prepare_offline", lambda front_end: None)
    monkeypatch.setattr(verdicts, "call_forked", lambda function, arguments, timeout: function(*arguments))
    return run


def test_a_wrong_cure_is_a_finding(command, monkeypatch):
    (cure,) = AVG_POOL_HALF_PADDING.cures
    monkeypatch.setattr(AVG_POOL_HALF_PADDING, "cures", [dataclasses.replace(cure, function=lambda x: x * 2)])
    status, text = command("avg_pool_half_padding")
    assert status == 1 and "WRONG" in text and "cured: outputs differ" in text and "1 cure failed" in text


def test_a_crash_is_a_result_and_the_rest_still_run(command, monkeypatch):
    def crash(function, arguments, timeout):
        raise NoAnswer("crash", "killed by signal 11")

    monkeypatch.setattr(verdicts, "call_forked", crash)
    status, text = command("avg_pool_stride")
    assert status == 1 and "avg_pool_stride 2, cured: killed by signal 11" in text


def test_on_a_chip_it_uses_the_detected_target_and_fresh_processes(command, monkeypatch):
    """No chip is here: the trials are asked to run on the NPU, and run on the CPU."""
    orders = []

    def on_cpu(function, arguments, timeout):
        orders.append(arguments[3:])
        return example_run.run_example(*arguments[:4], "cpu", None)

    monkeypatch.setattr(verdicts, "has_torch_npu", lambda: True)
    monkeypatch.setattr(verdicts, "inspect_machine", lambda: Machine("2", "2", "Ascend910_9362", "9.0.0"))
    monkeypatch.setattr(verdicts, "call_fresh", on_cpu)
    status, text = command("unfold_backward_size")
    assert status == 0 and orders == [["A3:9.0.0", "npu", None]] * 2
    assert "absent; cure: right" in text and "Run on Ascend910_9362" in text and "Offline" not in text


def test_every_example_can_leave_the_cpu():
    """An example that makes a tensor of its own, on the CPU, would fail on a chip and pass for a fault."""
    for fault in catalogue():
        for example in fault.examples:
            try:
                example.function(*tree_map_only(torch.Tensor, lambda t: t.detach().to("meta"), list(example.inputs())))
            except Exception as error:  # the meta device cannot read data, or run every kernel
                assert "cpu" not in str(error).lower() or "Could not run" in str(error), (fault, error)


def test_the_route_follows_the_target():
    scopes = [Scope(routes={"ge"}, families={"A2"}), Scope(routes={"aclnn"}, families={"310P"})]
    fault = Fault("two_routes", reason="", applies=scopes)
    assert [example_run.route_for(fault, Target(chip)) for chip in ("A2", "310P", "A5")] == ["ge", "aclnn", "ge"]


def test_what_it_refuses_and_skips(command, monkeypatch, tmp_path):
    status, text = command("avg_pool_stride", "--target", "A5")
    assert status == 0 and "do not apply to A5: avg_pool_stride" in text
    status, text = command("avg_pool_strid")
    assert status == 2 and "Did you mean 'avg_pool_stride'" in text
    assert command("--timeout", "nan")[0] == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(wheel.LOCATION_VARIABLE, raising=False)
    status, text = command()
    assert status == 2 and "downloads nothing" in text and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "arguments", "outcome", "words"),
    [
        (time.sleep, [60], "timeout", "within"),
        (signal.raise_signal, [signal.SIGKILL], "crash", "signal 9"),
        (os._exit, [3], "crash", "exit code 3"),
        (json.loads, ["{"], "error", "JSONDecodeError"),
    ],
)
@pytest.mark.parametrize("forked", [False, True])
def test_a_process_that_gives_no_answer(function, arguments, outcome, words, forked):
    call, what = (call_forked, function) if forked else (call_fresh, f"{function.__module__}:{function.__name__}")
    with pytest.raises(NoAnswer, match=words) as raised:
        call(what, arguments, 0.5 if outcome == "timeout" else 60)
    assert raised.value.outcome == outcome
