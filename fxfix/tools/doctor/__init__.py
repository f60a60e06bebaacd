"""`fxfix doctor`."""
