"""What is stored about the names of images."""

from stower.common.model.values import Value


class Tag(Value, frozen=True):
    """What is known of an image's name beyond what nodes report. It is stored in "tags"."""

    outdated: tuple[str, ...] = ()  # The name was taken from these images, but nodes still use it.
    owner: str = ""  # The ordinary user who gave the name, if one did.
    ids: tuple[str, ...] = ()  # The images to which that user gave the name.
    pulled: bool = False
    made: bool = False  # It was built, committed, imported, loaded or tagged through Stower.
    digest: str = ""  # The registry's digest, from the last pull or push through Stower.
