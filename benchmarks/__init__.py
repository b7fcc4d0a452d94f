"""Speed, memory and accuracy benchmarks. Run each as `python -m benchmarks.NAME`."""
