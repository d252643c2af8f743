"""The networks that every engine has."""

PREDEFINED = ("bridge", "host", "none")
# In a request to a node, this header names the user whose default network is meant.
USER_HEADER = "x-stower-user"


def is_user_network(mode: str) -> bool:
    return mode not in ("", "default", *PREDEFINED) and not mode.startswith("container:")
