"""A seeded slice of the coverage benchmark, in a process of its own: importing OpInfo changes torch's flags."""

import json
import subprocess
import sys

import pytest
from support import ROOT, python

SLICE = ["--seed", "7", "--samples", "1", "--slice", "60"]


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.coverage", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def rows_in(results, compiler):
    return [row for row in map(json.loads, results.read_text().splitlines()) if row["compiler"] == compiler]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path, page = tmp_path_factory.mktemp("opinfo") / "results.jsonl", (ROOT / "docs" / "coverage.md").read_text()
    done = benchmark(*SLICE, "--results", path)
    assert done.returncode == 0, done.stderr
    assert (ROOT / "docs" / "coverage.md").read_text() == page
    return path


def test_the_slice_runs_right_and_mostly_in_one_graph(results):
    plain, cured = rows_in(results, "torchair"), rows_in(results, "fxfix")
    assert len(plain) == len(cured) >= 45
    assert {row["name"]: row["errors"] for row in cured if row["errors"]} == {}
    assert sum(not row["outside"] for row in cured) >= 0.8 * len(cured)
    assert sum(not row["errors"] for row in plain) <= 0.7 * len(plain)


def test_a_crash_costs_one_operator_and_a_sweep_resumes(tmp_path):
    code = """
        import os, sys
        from benchmarks import coverage

        def run_sample(name, sample, compiler, options, real=coverage.run_sample):
            return os._exit(1) if (name, compiler) == ("abs", "fxfix") else real(name, sample, compiler, options)

        coverage.run_sample = run_sample
        coverage.main()
        coverage.main()
    """
    path = tmp_path / "results.jsonl"
    done = python(code, "--match", "^(abs|roll)$", "--samples", 1, "--compilers", "fxfix", "--results", path)
    assert done.stdout.count("| fxfix | 2 | 1 (50.0%) | 1 (50.0%) |") == 2
    assert [row["errors"] for row in rows_in(path, "fxfix")] == [{"any": "it crashed or timed out"}, {}]
