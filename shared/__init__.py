"""What any diffusion model needs, with no knowledge of a particular one."""
