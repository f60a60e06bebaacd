import json

import torch
import torch.nn.functional as F
from support import run

import fxfix


def two_pools(x):
    return F.avg_pool1d(x, 100) + F.avg_pool1d(x * 2, 100)


def test_an_event_has_the_operator_the_reason_the_values_and_the_line():
    report = run(two_pools, [torch.randn(1, 2, 300)]).report
    event = report.events[0]
    assert (event.kind, event.fault, event.cure) == ("cured", "avg_pool_stride", "window_sums")
    assert event.values["stride"] == "[1, 100]" and event.source.endswith("F.avg_pool1d(x * 2, 100)")
    assert "cured: aten.avg_pool2d.default x2" in str(report) and "test_report.py:" in str(report)


def test_json_has_a_format_number_and_every_field():
    report = run(two_pools, [torch.randn(1, 2, 300)]).report
    stored = json.loads(report.to_json())
    assert stored["format"] == 1 and stored["target"] == "A2:8.3.RC2"
    assert " ".join(stored["events"][0]) == "kind operator reason action values source fault cure graph"
    assert [fxfix.Event(**event) for event in stored["events"]] == report.events


def test_html_escapes_the_users_names():
    markup = "<script>alert(1)</script>"
    event = fxfix.Event("cured", markup, markup, markup, {markup: markup}, markup, markup)
    page = fxfix.Report([event], [markup], markup)._repr_html_()
    assert "<script>" not in page and page.count("&lt;script&gt;") == 9


def test_a_model_of_pytorchs_own_modules_is_placed_by_the_module():
    report = run(torch.nn.Sequential(torch.nn.ReLU(), torch.nn.AvgPool1d(100)), [torch.randn(1, 2, 300)]).report
    assert "AvgPool1d" in report.events[0].source
