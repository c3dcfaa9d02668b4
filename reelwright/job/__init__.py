"""What the user asks for. Flags, files, presets and settings go in, and a `Job` comes out."""
