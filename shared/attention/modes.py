"""The attention modes that exist, known without importing any of them."""

MODULES = {name: f"shared.attention.backends.{name}" for name in ("sdpa", "int8")}


def mode_names() -> list[str]:
    return ["auto", *MODULES]
