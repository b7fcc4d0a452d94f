"""A model's graph, which is built once from a trace, and the passes that rewrite it."""
