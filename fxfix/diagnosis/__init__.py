"""What is behind `fxfix doctor`, `explain`, `faults` and `selftest`. Only `trials` imports torch at the top."""
