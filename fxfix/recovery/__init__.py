"""Run time: compare with eager, and find the node behind a failure."""
