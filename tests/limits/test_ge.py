import pytest

from fxfix.limits import ge


def pool(stride, kernel=(2, 2)):
    return {"strides": [1, 1, *stride], "ksize": [1, 1, *kernel], "pads": [0] * 4}


@pytest.mark.parametrize("family", ["910", "310P", "A2", "A3", None])
def test_bounds_are_exact_and_end_with_a5(family):
    cases = [
        ("AvgPoolV2", pool((63, 63)), pool((1, 64))),
        ("AvgPoolV2Grad", pool((1, 1), (15, 17)), pool((1, 1), (16, 16))),
        ("MaxPoolWithArgmaxV1", pool((89, 89)), pool((90, 89))),
        ("Conv2D", {"strides": [1] * 4, "dilations": [1, 1, 1, 255]}, {"strides": [1] * 4, "pads": [0, 0, 256, 256]}),
        (
            "Conv3D",
            *({"strides": s, "dilations": [1] * 5, "pads": [0] * 6} for s in ([1, 1, 99, 1, 1], [1] * 4 + [64])),
        ),
    ]
    for kind, within, beyond in cases:
        assert ge.broken_bound(kind, within, family) is None
        assert ge.broken_bound(kind, beyond, family).startswith(kind)
        assert ge.broken_bound(kind, beyond, "A5") is None


def test_dtypes():
    assert ge.refused_dtypes("Erf", {"x": "int64"}) == "Erf does not take x in int64"
    assert ge.refused_dtypes("ConcatV2", {"x0": "float32", "x1": "float32", "concat_dim": "int64"}) is None
    assert "together" in ge.refused_dtypes("ConcatV2", {"x0": "float32", "x1": "float16", "concat_dim": "int64"})
    assert ge.refused_dtypes("Add", {"x1": "int32", "x2": "float32"}) is None  # it promotes
    sizes = {"x1": "int32", "x2": "int64"}
    assert ge.refused_dtypes("Sub", sizes) and not ge.refused_dtypes("Sub", sizes, may_be_sizes=True)


def test_what_is_unknown_is_allowed():
    assert ge.refused_dtypes("SomeonesOwn", {"x": "bool"}) is None
    assert ge.broken_bound("SomeonesOwn", {}, "A2") is None
    assert ge.on_ai_core("SomeonesOwn", {"x": "bool"}) is None and ge.on_ai_core("Add", {"x1": "float32"}, "A5") is None


@pytest.mark.parametrize("family", ["A2", "A3", None])
def test_which_processor(family):
    assert ge.on_ai_core("Cumsum", {"x": "float32", "axis": "int32"}, family) is True
    assert ge.on_ai_core("Cumsum", {"x": "int64", "axis": "int32"}, family) is False
    assert ge.on_ai_core("Transpose", {"x": "complex64", "perm": "int64"}, family) is False
