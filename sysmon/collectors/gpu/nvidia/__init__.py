"""NVIDIA GPUs. Only `nvml_worker` and the modules that it imports call NVML, in a child process."""
