"""The mathematics that several cures and lowerings share."""
