"""The faults, one file for each family. A `Fault` at the top of any file here is in the catalogue."""
