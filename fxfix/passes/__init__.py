"""One graph in, one graph out. A pass knows a compiler only through `protocol`, and no fault by name."""
