"""Many jobs at once. Batch files go in, and checked, planned jobs come out."""
