"""Decoders of the Llama kind: the model, its families, their files, compressing and generating."""
