"""`fxfix selftest`."""
