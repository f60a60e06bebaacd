"""A handful of the measurements in docs/models.md."""

import pytest

from benchmarks.run_models import Result, Setting, markdown, measure


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("CAM++", Setting(dynamic=True)),
        ("LogMel", Setting()),
        ("Whisper", Setting(sdpa=True)),
        ("wav2vec2", Setting(training=True, sdpa=True)),
    ],
)
def test_a_model_stays_wholly_in_the_graph(name, setting):
    result = measure(name, setting)
    assert result.is_whole, result


def test_a_failure_of_plain_torchair_is_measured_as_one():
    result = measure("CAM++", Setting(plain=True))
    assert result.summary == "fails" and "AvgPoolV2" in result.detail


def test_the_total_counts_only_the_models_that_were_measured():
    table = {"a": {"x": Result("1 graph", True)}, "b": {"x": Result("split")}, "c": {"x": None}}
    assert markdown(table).endswith("| **1 of 2** |")
