"""What the CPU plans of all ops and weight formats share."""
