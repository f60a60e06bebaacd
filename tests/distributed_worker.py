"""Run by torchrun: train eagerly and through fxfix, and compare the weights."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.nn.parallel import DistributedDataParallel

import fxfix
from fxfix.simulator import front_end, ge, wheel


class Net(nn.Module):
    def __init__(self, reduces):
        super().__init__()
        self.conv, self.head, self.reduces = nn.Conv1d(2, 3, 3), nn.Linear(3, 2), reduces

    def forward(self, x):
        hidden = F.avg_pool1d(self.conv(x), 100, ceil_mode=True).sigmoid()
        if self.reduces:
            hidden = hidden * all_reduce(hidden.detach().cos(), "sum", dist.group.WORLD)
        return self.head(hidden).square().mean()


def trained(net, wrap):
    net = copy.deepcopy(net)
    model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 2, 250)).backward()
        optimizer.step()
    return list(net.parameters())


def refusing_on_rank_zero(graph):
    if dist.get_rank() == 0 and any(op.type == "Sigmoid" for op in graph.ge):
        raise RuntimeError("op type: Sigmoid")


def main():
    dist.init_process_group("gloo")
    front_end.load(wheel.find())
    torch.manual_seed(0)
    plain, reducing = Net(False), Net(True)

    # DDP's own all-reduce is outside the graph, so one rank may search alone.
    backend = fxfix.backend(target="A2", verify=True)
    with ge.watch(refusing_on_rank_zero):
        actual = trained(plain, lambda net: torch.compile(DistributedDataParallel(net), backend=backend))
    torch.testing.assert_close(actual, trained(plain, DistributedDataParallel))
    assert any(event.kind == "outside" for event in backend.report.events) == (dist.get_rank() == 0)

    for fallback in (["aten.sigmoid"], ["aten.sigmoid", "_c10d_functional.all_reduce"]):
        torch._dynamo.reset()
        backend = fxfix.backend(target="A2", verify=True, fallback=fallback)
        with ge.watch() as graphs:
            actual = trained(reducing, lambda net, backend=backend: torch.compile(net, backend=backend, fullgraph=True))
        torch.testing.assert_close(actual, trained(reducing, lambda net: net))
        assert len(graphs) > 2 and any(event.kind == "unverified" for event in backend.report.events)

    torch._dynamo.reset()
    shown = []

    def refusing(graph):
        shown.append(graph)
        raise RuntimeError("op type: Conv2D")

    try:
        with ge.watch(refusing):
            trained(reducing, lambda net: torch.compile(net, backend=fxfix.backend(target="A2", verify=True)))
    except RuntimeError as error:
        assert "is not run again" in str(error) and len(shown) == 1
        print("rank done")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
