"""Which entries of PyTorch's table of decompositions may be run."""

import torch

from fxfix.internals import decomposition_table
from fxfix.patterns.decomposition import decomposed_operators

aten = torch.ops.aten


def is_pytorchs(function):
    return getattr(function, "func", function).__module__.startswith("torch.")


def test_of_the_vendors_entries_only_those_that_compute_are_used(monkeypatch):
    def meta_index_put_patch(x, indices, values, accumulate=False):
        return x.new_empty(x.shape)

    monkeypatch.setitem(decomposition_table, aten.index_put.default, meta_index_put_patch)
    vendors = {
        op for op, function in decomposition_table.items() if not is_pytorchs(function) and op.namespace == "aten"
    }
    batch_norm = aten._native_batch_norm_legit_no_training.default
    assert vendors > {aten.index_put.default, aten.native_dropout_backward.default, batch_norm}
    assert vendors.intersection(decomposed_operators()) == {batch_norm}
    arguments = torch.randn(2, 3, 4), None, None, torch.randn(3), torch.rand(3) + 1, 0.1, 1e-5
    torch.testing.assert_close(decomposition_table[batch_norm](*arguments)[0], batch_norm(*arguments)[0])


def test_none_of_pytorchs_own_is_taken_for_a_fake_kernel():
    left_out = decomposition_table.keys() - set(decomposed_operators())
    own = {op for op in left_out if is_pytorchs(decomposition_table[op])}
    assert all(torch.Tag.nondeterministic_seeded in op.tags or "dropout" in str(op) for op in own)
