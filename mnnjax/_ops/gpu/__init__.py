"""What the GPU plans of all ops and weight formats share."""
