"""The networks that every engine has, and the label on those that Stower makes."""

PREDEFINED = ("bridge", "host", "none")
ID_LABEL = "stower.id"


def is_user_network(mode: str) -> bool:
    return mode not in ("", "default", *PREDEFINED) and not mode.startswith("container:")
