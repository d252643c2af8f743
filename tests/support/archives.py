"""Small tar archives, in memory."""

import io
import tarfile


def archive_of(files, mode="w"):
    """A value is a file's text, or else the attributes of a member that has no content."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as made:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for attribute, value in content.items():
                    setattr(member, attribute, value)
                made.addfile(member)
            else:
                member.size = len(content.encode())
                made.addfile(member, io.BytesIO(content.encode()))
    return buffer.getvalue()


def files_in(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}
