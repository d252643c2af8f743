"""What an engine gets of a user's Dockerfile, and of the names in a user's archive."""

import gzip
import json
import re
import tarfile

import pytest
import pytest_twisted
from hypothesis import given
from hypothesis import strategies as st
from twisted.internet import reactor

from stower.common.docker.images import full_name
from stower.common.docker.names import engine_name, image_owner, private_image, with_given_images
from stower.common.errors import StowerError
from stower.common.http.exchange import Request, read_all
from stower.framework.api.docker.archives import Archive
from stower.framework.api.translate.dockerfile import Dockerfile
from tests.support.archives import archive_of, files_in


@pytest.mark.parametrize(
    ("text", "images"),
    [
        ("ARG V=1\r\nfrom --platform=x \\\r\n  base:${V} AS a\r\nCOPY --from=0 a b", ["base:2"]),
        ('ARG A="x" B=$A/y\nFROM $B:${C:-z}${A:+1}\nARG B=late\nFROM $B', ["x/y:z1", "x/y"]),
        ("FROM one AS Two\nFROM two\nCOPY --chown='a:b' --from=\"three\" a b", ["one", "three"]),
        ("FROM later\nFROM scratch AS later", ["later"]),
        ("FR\\\n# a comment\n\nOM joined", ["joined"]),
        ("# escape=`\nFROM one\nRUN dir c:\\\nFROM `\n two", ["one", "two"]),
        ("FROM one\nRUN echo \\\nFROM part-of-the-command", ["one"]),
        ("FROM one\nCOPY\u00a0--from=123456789012 a b", ["one", "123456789012"]),
        ("FROM one\nRUN echo \\\\\nFROM two", ["one", "two"]),
        ("FROM one AS target\nFROM never-built", ["one"]),
    ],
)
def test_the_images_of_a_dockerfile(text, images):
    assert Dockerfile(text, {"V": "2"}, "target").images == images


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('COPY --fr"om"=hers a b', "line 2: cannot read the option"),
        ('COPY --chown="a b" --from=hers a b', "cannot read the option"),
        ("COPY --from=0 --from=hers a b", "cannot read the option"),
        ("COPY -- --from=hers a b", "cannot read the option"),
        ("RUN --mount=type=bind,from=hers true", "requires BuildKit"),
        ("ONBUILD COPY --from=hers a b", "ONBUILD with --from"),
        ("FROM $UNSET", "is not the name of an image"),
        ("FROM a b", "write FROM IMAGE"),
        ("\ufeffFROM hers", "unknown instruction"),
    ],
)
def test_what_an_engine_might_read_otherwise_is_refused(line, cause):
    with pytest.raises(StowerError, match=re.escape(cause)):
        Dockerfile(f"FROM one\n{line}", {})


def test_the_engine_gets_its_own_names_and_a_cache_for_each_user():
    text = "# why\nFROM app AS one\nRUN a \\\n  b\n\nFROM one\nCOPY --from=one a b"
    stage = engine_name("ann", "one")
    assert Dockerfile(text, {}).rewritten("ann", {"app": "hers:1"}).splitlines() == [
        "# why",
        f"FROM hers:1 AS {stage}",
        "LABEL io.stower.user=ann",
        "RUN a   b",
        "",
        f"FROM {stage}",
        "LABEL io.stower.user=ann",
        f"COPY --from={stage} a b",
    ]


PIECES = ["FROM", "COPY", "RUN", "AS", "--from=", "hers", "x", "0", "\\", "`", "#", '"', "$", "\r"]


@given(st.lists(st.sampled_from([*PIECES, " ", " ", "\n", "\nFROM ", "\nCOPY ", "# escape=`\n"])))
def test_a_rewritten_dockerfile_names_only_the_images_that_were_checked(pieces):
    try:
        dockerfile = Dockerfile("".join(pieces), {})
    except StowerError:
        return
    written = dockerfile.rewritten("ann", dict.fromkeys(dockerfile.images, "checked"))
    sources = re.findall(r"^(?:FROM (?:--\S+ )*|COPY --from=)(\S+)", written, re.MULTILINE)
    own_stage = re.escape(engine_name("ann", ""))
    assert all(re.fullmatch(rf"checked|\d+|\S+{own_stage}", each) for each in sources), written


@given(
    owner=st.text(min_size=1, max_size=8).filter(str.isprintable),
    name=st.sampled_from(["app", "a/b:1", "Host:5000/a/b:C", "x--61/a", "stower.internal/bob/a"]),
)
def test_a_private_name_is_one_that_an_engine_takes_and_can_be_read_back(owner, name):
    private, part = private_image(owner, full_name(name)), r"[a-z0-9]+(([._]|-+)[a-z0-9]+)*"
    assert re.fullmatch(rf"{part}(/{part})+:\w+", private)
    assert image_owner(private) == (owner, full_name(name))
    assert with_given_images(owner, f"tagged {private}") == f"tagged {full_name(name)}"


async def changed(data, change):
    request = Request("POST", "/")
    with request.scope:
        return await change(await Archive.receive(reactor, request, data))


@pytest_twisted.ensureDeferred
async def test_every_list_in_an_archive_gets_the_new_names():
    index = [{"annotations": {"org.opencontainers.image.ref.name": "c:1"}}]
    files = {
        "a/../manifest.json": json.dumps([{"repotags": ["a:1"]}]),
        "repositories": json.dumps({"b": {"1": "layer"}}),
        "index.json": json.dumps({"manifests": index}),
        "blob": "a:1",
    }

    async def rename(archive):
        names = await archive.image_names()
        assert names == ["a:1", "b:1", "c:1"]
        return await read_all(archive.with_image_names({name: f"new/{name}" for name in names}))

    found = files_in(await changed(archive_of(files, "w:gz"), rename))
    assert json.loads(found["a/../manifest.json"]) == [{"repotags": ["new/a:1"]}]
    assert json.loads(found["repositories"]) == {"new/b": {"1": "layer"}}
    assert b'"io.containerd.image.name": "new/c:1"' in found["index.json"]
    assert found["blob"] == b"a:1"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"junk", "not an archive"),
        (archive_of({"a": ""}), "lists no images"),
        (archive_of({"manifest.json": "{"}), "not an archive"),
        (archive_of({"manifest.json": {"type": tarfile.SYMTYPE, "linkname": "a"}}), "plain file"),
    ],
    ids=["junk", "no list", "broken list", "link"],
)
@pytest_twisted.ensureDeferred
async def test_an_archive_whose_names_cannot_be_read_is_refused(data, cause):
    with pytest.raises(StowerError, match=cause):
        await changed(data, Archive.image_names)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest_twisted.ensureDeferred
async def test_a_context_may_lack_its_last_padding_but_none_of_its_data(pack):
    async def rewrite(archive):
        return await read_all(archive.with_dockerfile(*await archive.dockerfile("")))

    data = archive_of({"Dockerfile": "FROM x", "last": "data"}).rstrip(b"\0")
    assert files_in(await changed(pack(data), rewrite)) == {
        "last": b"data",
        "Dockerfile": b"FROM x",
    }
    with pytest.raises(StowerError, match="unexpected end of data"):
        await changed(pack(data[:-1]), rewrite)


@pytest_twisted.ensureDeferred
async def test_the_dockerfile_that_was_read_is_the_only_one_that_the_engine_gets():
    link = {"type": tarfile.SYMTYPE, "linkname": "real"}
    files = {"Dockerfile": "FROM first", "real": "\ufeffFROM linked", "./Dockerfile": link}

    async def rewrite(archive):
        assert await archive.dockerfile("") == ("Dockerfile", "FROM linked")
        return await read_all(archive.with_dockerfile("Dockerfile", "FROM ours"))

    found = files_in(await changed(archive_of(files), rewrite))
    assert found == {"real": "\ufeffFROM linked".encode(), "Dockerfile": b"FROM ours"}
