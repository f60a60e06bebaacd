import os
import sys

os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

import pytest
import torch

from fxfix.simulator import front_end, wheel


def pytest_configure(config):
    torch.set_num_threads(1)
    if not hasattr(config, "workerinput"):  # download once, before the workers start
        wheel.fetch(say=lambda message: print(message, file=sys.stderr))


@pytest.fixture(scope="session", autouse=True)
def torchair():
    """The real torchair front end. It patches torch for good, so every test gets it and none depends on the order."""
    package = front_end.load(wheel.find())
    package.get_npu_backend()
    return package


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    torch.manual_seed(0)
