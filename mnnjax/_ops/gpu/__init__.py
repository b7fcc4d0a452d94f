"""What the GPU plans of all variants share."""
