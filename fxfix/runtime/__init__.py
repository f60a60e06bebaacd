"""What watches a compiled graph: contracts, guards, and the search for a guilty node."""
