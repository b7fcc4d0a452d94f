"""Takes a tree of parameters apart into its weights, by path, and puts it together again."""
