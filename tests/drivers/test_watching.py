"""List and watch, on a real API server."""

import pytest
import pytest_twisted
from twisted.internet import reactor

from stower.common.config.settings import KubernetesSettings
from stower.common.runtime.asyncio_bridge import await_asyncio
from stower.common.runtime.waiting import first_of, sleep, within
from stower.framework.drivers.kubernetes import watching
from stower.framework.drivers.kubernetes.api import Api
from stower.framework.drivers.kubernetes.core.objects import PodObject
from tests.support.serving import Server


@pytest_twisted.async_yield_fixture()
async def api(control):
    api = Api(reactor, KubernetesSettings(str(control.kubeconfig())))
    await api.prepare()
    yield api
    await await_asyncio(api._session.close())
    control.clear()


@pytest.fixture
def watcher(api):
    return watching.Watcher(
        reactor, api, "/api/v1/pods", PodObject, lambda pod: pod.metadata.name, "spec.nodeName!="
    )


async def no_congestion():
    pass


@pytest_twisted.ensureDeferred
async def test_a_list_has_all_of_its_pages(control, watcher, monkeypatch):
    monkeypatch.setattr(watching, "PAGE", 2)
    for name in "abcde":
        control.add_pod(name, 1, nodeName="n1")
    assert await watcher.list_all() == tuple("abcde")


@pytest_twisted.ensureDeferred
async def test_a_watch_that_the_server_ends_goes_on_where_it_was(control, watcher, monkeypatch):
    monkeypatch.setattr(watching, "WATCH_SECONDS", 1)
    await watcher.list_all()
    told = []

    async def script():
        for name in "ab":
            control.add_pod(name, 1, nodeName="n1")
            await sleep(reactor, 1.1)  # Past the end of a watch.
        control.clear()
        while sum(deleted for _, deleted in told) < 2:
            await sleep(reactor, 0.02)

    watch = watcher.watch(lambda *event: told.append(event), no_congestion)
    await within(reactor, 20, first_of(script(), watch))
    assert told[:2] == [("a", False), ("b", False)]
    assert sorted(name for name, deleted in told if deleted) == ["a", "b"]


@pytest_twisted.ensureDeferred
async def test_it_resumes_from_a_bookmark_and_names_a_malformed_event(control):
    """A real server sends bookmarks when it likes, so this one is scripted."""
    bookmark = b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"77"}}}\n{"ty'
    replies, asked = [bookmark, b'{"type":"ADDED","object":[]}\n'], []
    server = Server(
        lambda request: asked.append(request.path) or request.answer(200, replies.pop(0))
    )
    api = Api(reactor, KubernetesSettings(str(control.kubeconfig(server=server.url))))
    with pytest.raises(ConnectionError, match="its reply is malformed"):
        await watching.Watcher(reactor, api, "/pods", PodObject, str).watch(print, no_congestion)
    await await_asyncio(api._session.close())
    server.close()
    assert "resourceVersion=77&allowWatchBookmarks=true" in asked[1]


@pytest_twisted.ensureDeferred
async def test_a_watch_from_too_long_ago_has_expired(control, watcher):
    await watcher.list_all()
    for name in "abc":
        control.add_pod(name, 1)
    control.stop("kube-apiserver")  # It keeps history in its memory.
    control.start_api_server()
    with pytest.raises(watching.Expired):
        await within(reactor, 20, watcher.watch(print, no_congestion))
