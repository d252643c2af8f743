"""How Docker reads the text of a failed start."""


def start_exit_code(message: str) -> int:
    text = message.lower()
    if "executable file not found" in text or "no such file or directory" in text:
        return 127
    return 126 if "permission denied" in text or "is a directory" in text else 128


def is_about_a_port(message: str) -> bool:
    """Whether a start failed for lack of a port, which is no sign of a faulty node."""
    return "failed programming external connectivity" in message or "offer the port" in message
