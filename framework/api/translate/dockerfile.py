"""Reads what a Dockerfile starts from, so that its build goes where those images are."""

import re
import string


def base_images(dockerfile: str, arguments: dict[str, str]) -> list[str]:
    """Return what FROM and COPY --from name. That includes earlier stages, which are no images."""
    values: dict[str, str] = {}
    bases = []
    for line in re.sub(r"\\[ \t\r]*\n", " ", dockerfile).splitlines():
        word, *rest = line.split() or [""]
        if word.upper() == "ARG" and rest:
            name, _, default = rest[0].partition("=")
            values[name] = str(arguments.get(name, default.strip("\"'")))
        elif word.upper() == "FROM":
            bases += [each for each in rest if not each.startswith("--")][:1]
        elif word.upper() == "COPY":
            bases += [each.removeprefix("--from=") for each in rest if each.startswith("--from=")]
    named = (string.Template(base).safe_substitute(values) for base in bases)
    return list(dict.fromkeys(base for base in named if not base.isdecimal()))
