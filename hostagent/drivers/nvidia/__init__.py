"""NVIDIA GPUs, through NVML in a child process."""
