"""How a job will run. A `ResolvedJob` and a `Machine` go in, and a `Plan` comes out. Nothing here imports torch."""
