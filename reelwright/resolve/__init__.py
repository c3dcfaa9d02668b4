"""Fills in all that a job leaves open. A `Job` goes in, and a `ResolvedJob` comes out."""
