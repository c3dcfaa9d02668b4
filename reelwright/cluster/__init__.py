"""A batch on several GPUs or hosts, on Ray."""
