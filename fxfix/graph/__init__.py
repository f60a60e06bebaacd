"""Questions about an FX graph, and small edits to it."""
