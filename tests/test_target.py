"""Every spelling of a chip and a release, and their detection."""

import itertools
import sys
import types

import pytest
from cann import forget_cann, write

from fxfix import OptionError, Target
from fxfix.installation import find_installation
from fxfix.target import Release

CHIPS = {
    "910": "910 910A 910ProA 910ProB 910PremiumA",
    "310P": "310P 310P1 310P2 310P3 310P4 310P5 310P7",
    "A2": "910B1 910B2 910B2C 910B3 910B4 910B4-1",
    "310B": "310B 310B1 310B2 310B3 310B4",
    "A3": "910_93 910_9391 910_9392 910_9381 910_9382 910_9372 910_9362 910_9363 910C",
    "A5": "950 950PR_9599 950DT_9582 910_95 910_9599",
}
IN_ORDER = (
    "7.0.0 8.0.RC1 8.0.RC3.alpha003 8.0.RC3 8.0.RC3.20 8.0.0.alpha001 8.0.0 8.2.T2 8.2.T10 8.2.rc1.alpha002 8.2.RC1 "
    "8.3.RC1 8.3.RC2 8.3.0 8.5.0.alpha001 8.5.0-beta 8.5.0.beta2 8.5.0-beta.10 8.5.0-rc.1 8.5.0 8.5.1 8.10.0 "
    "9.0.0-beta.1 9.0.0-beta.2 9.0.0 9.1.0-beta.1"
)


@pytest.mark.parametrize("family", CHIPS)
def test_every_name_of_a_chip_in_any_case(family):
    names = [family, *(prefix + name for name in CHIPS[family].split() for prefix in ("", "Ascend", "Ascend "))]
    for name, case in itertools.product(names, (str, str.lower, str.upper)):
        assert Target(case(name)).family == family, name


@pytest.mark.parametrize(
    ("name", "family"), [("910B", None), ("910b", None), ("Ascend910B", "910"), ("ascend910b", "A2")]
)
def test_the_three_meanings_of_910b(name, family):
    assert Target(name).family == family


def test_releases_sort_in_the_vendors_order():
    for earlier, later in itertools.combinations(IN_ORDER.split(), 2):
        assert Release(earlier.upper()) < Release(later.lower()), (earlier, later)


@pytest.mark.parametrize(
    "spellings",
    [("8.3.RC2", "8.3.rc2", "CANN 8.3.RC2", " v8.3.RC2 "), ("9.0.0-beta.2", "9.0.0.beta2"), ("8.5", "8.5.0")],
)
def test_spellings_of_one_release_are_equal(spellings):
    assert len(set(map(Release, spellings))) == 1


def test_the_forms_of_a_target():
    target = Target("Ascend910B2", "8.3.RC2")
    assert target == Target("a2:8.3.rc2") == Target(" A2 ： 8.3.RC2 ") == Target.parse(target)
    for each in (target, Target(), Target("A3"), Target("8.5.0")):
        assert Target(str(each)) == each
    assert (Target("8.5.0").family, Target("A3").release) == (None, None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Ascend910B22", "Did you mean 'Ascend910B2'"),
        ("A2:eight", "8.3.RC2"),
        ("A2:", "release"),
        ("", "text"),
        (2, "2"),
    ],
)
def test_a_bad_target_is_refused_with_advice(text, words):
    with pytest.raises(OptionError, match=words):
        Target.parse(text)


@pytest.fixture
def root(tmp_path, monkeypatch):
    forget_cann(monkeypatch)
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace())  # the simulated one would name its chip
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    return tmp_path


INSTALL_INFO = "package_name=toolkit\ninnerversion=V100R001C23\ncompatible_version=[V100R001C15]\nversion=8.3.RC2\n"


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("aarch64-linux/ascend_toolkit_install.info", INSTALL_INFO),
        ("ascend_toolkit_install.info", INSTALL_INFO.replace("\n", "\r\n").encode("utf-16")),
        ("x86_64-linux/ascend_nnae_install.info", "# 版本\nversion = 8.3.RC2 # 商用".encode("gbk")),
        ("version.cfg", "# version: 1.0\nruntime_running_version=[7.6:8.0.0]\ntoolkit_running_version=[7.6.0:8.3.RC2]"),
        ("share/info/runtime/version.info", '\ufeffVersion="8.3.RC2"\n'),
        ("compiler/version.info", "Version=7.8.0.1.200\nversion_dir=8.3.RC2\n"),
    ],
)
def test_the_release_is_read_from_any_of_canns_files(root, path, content):
    write(root / path, content)
    assert Target.detect() == Target("8.3.RC2")


@pytest.mark.parametrize("path", ["aarch64-linux/ascend_ops_install.info", "share/info/ops_math/version.info"])
def test_the_operator_package_decides_the_release(root, path, monkeypatch):
    write(root / "aarch64-linux/ascend_toolkit_install.info", "version=9.3.0")
    write(root / path, "Version=9.2.0")
    monkeypatch.setenv("SOC_VERSION", "ascend910_93")
    assert (find_installation().toolkit_version, Target.detect()) == ("9.3.0", Target("A3:9.2.0"))


def test_where_an_installation_is_looked_for(root, monkeypatch):
    write(root / "opp" / "scene.info", "")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(root / "gone"))
    assert (find_installation(), Target.detect()) == (None, Target())
    monkeypatch.setattr("fxfix.installation.DEFAULT_ROOTS", (root / "gone", root / "opp"))
    assert find_installation().root == root / "opp"
    monkeypatch.setenv("ASCEND_OPP_PATH", f"{root}/opp/")
    assert find_installation().root == root


@pytest.mark.parametrize(
    ("chip", "release", "expected"),
    [
        ("Ascend910B4-1", "8.2.rc1.alpha002", "A2:8.2.rc1.alpha002"),
        ("Ascend910B", "", "910:8.3.RC2"),
        (None, "9.0.0", "unknown:9.0.0"),
        ("Ascend1000X", "9.0.0", "unknown:9.0.0"),
        ("Ascend310P3", "next", "310P"),
    ],
)
def test_torch_npu_is_asked_first_and_a_name_that_is_too_new_is_unknown(root, monkeypatch, chip, release, expected):
    write(root / "ascend_toolkit_install.info", INSTALL_INFO)
    utils = types.SimpleNamespace(get_cann_version=lambda module: release)
    npu = types.SimpleNamespace(is_available=lambda: bool(chip), get_device_name=lambda: chip, utils=utils)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(npu=npu))
        assert str(Target.detect()) == expected
