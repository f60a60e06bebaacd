"""`fxfix explain`."""
