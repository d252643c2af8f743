"""The networks that every engine has."""

PREDEFINED = ("bridge", "host", "none")


def is_user_network(mode: str) -> bool:
    return mode not in ("", "default", *PREDEFINED) and not mode.startswith("container:")
