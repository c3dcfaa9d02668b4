"""Which models exist, and where their files are. A model's name or path goes in, and a `Model` comes out."""
