"""The passes that `accelerate` takes a graph through. Each takes a graph and gives a graph."""
