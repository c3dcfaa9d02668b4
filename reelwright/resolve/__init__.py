"""Fills in a job's unset options and validates it. A `Job` goes in, and a `ResolvedJob` comes out."""
