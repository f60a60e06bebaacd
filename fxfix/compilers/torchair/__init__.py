"""torchair and npugraph_ex."""
