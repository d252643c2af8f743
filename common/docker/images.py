"""Names of images, in the form in which an engine lists them."""


def split_name(name: str) -> tuple[str, str]:
    """The repository, and the tag or digest with its separator, if there is one."""
    name, at, digest = name.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:
        repository, colon, tag = name, "", ""
    for prefix in ("docker.io/", "index.docker.io/"):
        repository = repository.removeprefix(prefix)
    if repository.count("/") == 1:
        repository = repository.removeprefix("library/")
    return repository, f"@{digest}" if at else f"{colon}{tag}"


def full_name(name: str, tag: str = "") -> str:
    """`tag` is as in the Engine API's queries, where it may also be a digest."""
    repository, version = split_name(name)
    if tag:
        version = f"@{tag}" if ":" in tag else f":{tag}"
    return repository + (version or ":latest")


def is_image_id(reference: str) -> bool:
    return reference.startswith("sha256:")
