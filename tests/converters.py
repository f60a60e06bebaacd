"""Put a mended converter in torchair's place, for the length of one test."""

import sys


def replace_converter(monkeypatch, op, converter):
    monkeypatch.setattr(op, "_ge_converter", op._ge_converter)  # so that it is put back
    sys.modules["torchair"].register_fx_node_ge_converter(op)(converter)
