"""How Docker reads the text of a failed start."""


def start_exit_code(message: str) -> int:
    text = message.lower()
    if "executable file not found" in text or "no such file or directory" in text:
        return 127
    return 126 if "permission denied" in text or "is a directory" in text else 128


def is_about_a_port(message: str) -> bool:
    """A port that is not to be had on a node does not make the node a bad one."""
    return "failed programming external connectivity" in message or "offer the port" in message
