"""The dashboard in a real browser. Screenshots are left in build/screenshots."""

import http.client
import os
import signal
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, dashboard, exit_stack, in_its_thread
from tests.support.cluster import Cluster
from tests.support.secured import Secured
from tests.support.tools import ROOT, until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with exit_stack() as stack:
        yield in_its_thread(stack.enter_context)(cm=chromium())


@pytest.fixture
def visit(browser):
    """A page that asks for anything elsewhere, breaks its policy or raises fails the test."""
    with exit_stack() as stack:
        wrong = []

        def open_page(env, **options):
            url, process = stack.enter_context(dashboard(env))
            context = stack.enter_context(
                browser.new_context(**{"viewport": {"width": 1280, "height": 720}} | options)
            )
            page, origin = context.new_page(), url.rsplit("/", 3)[0]
            page.on("pageerror", wrong.append)
            page.on("dialog", wrong.append)
            page.on("request", lambda r: r.url.startswith(f"{origin}/") or wrong.append(r.url))
            page.on("console", lambda m: "Policy" in m.text and wrong.append(m.text))
            page.goto(url)
            page.server = process
            return page

        yield open_page
        assert wrong == []


@pytest.fixture(scope="module")
def busy():
    nodes = (
        "name=gpu,count=3,cpus=32,memory=128g,gpus=4,site=east",
        "name=cpu,count=3,cpus=16,memory=64g,label.disk=ssd",
    )
    with Cluster(*nodes) as cluster:
        for options in (
            "--name=train --count=3 --cpus=8 -m 32g --gpus=2 -l stower.user=ann",
            "--name=tune --count=9 --cpus=2 -m 8g --gpu-share=0.5 -l stower.user=bob",
            "--name=etl --count=7 --cpus=4 -m 6g --constraint=disk==ssd -l stower.user=cleo",
            "--name=index --cpus=3 -m 40g --constraint=disk==ssd -l stower.user=ann",
            "--name=sweep --count=120 --cpus=4 -m 8g --gpus=2 -l stower.user=bob",
        ):
            cluster.stower("run", "-d", *options.split(), "host", "sleep", "600")
        until(lambda: cluster.api.call("GET", "/info")["ContainersRunning"] >= 20)
        yield cluster


def shoot(page, name):
    page.screenshot(path=ROOT / f"build/screenshots/{name}.png")


def go(page, tab):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=tab).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(tab)


@in_its_thread
def test_an_empty_cluster_says_what_to_do_and_a_pool_is_seen_to_grow(start_cluster, visit):
    cluster = start_cluster(options=[f"--config={ROOT}/examples/pool.toml", "--idle-limit=1h"])
    page = visit(cluster.env)
    expect(page.locator("#view")).to_contain_text("No node has joined yet")
    shoot(page, "empty")
    for tab, words in (
        ("Queue", "Nothing waits"),
        ("Offers", "No offer"),
        ("Pool", "0 machines from local"),
    ):
        go(page, tab)
        expect(page.locator("#view")).to_contain_text(words)
    cluster.stower("run", "-d", "--cpus=1", "host", "sleep", "600")
    expect(page.locator("#view .badge")).to_have_text("busy")
    shoot(page, "pool")


@in_its_thread
def test_a_busy_cluster_shows_its_packing_queue_offers_and_shares(busy, visit):
    page = visit(busy.env)
    expect(page.locator(".nodes > li")).to_have_count(6)
    shoot(page, "busy")
    node = busy.inspect("train-0")["Node"]["Name"]
    cpus = page.locator(".nodes > li", has_text=node).locator(".bar").first
    part = cpus.locator('[title^="train-0: 8 CPU"]')
    assert part.bounding_box()["width"] == pytest.approx(cpus.bounding_box()["width"] / 4, abs=1)
    part.click()
    expect(page.locator("#view")).to_contain_text(f"Why it is on {node}")
    go(page, "Queue")
    expect(page.locator("tbody tr")).to_have_count(50)
    expect(page.locator("tbody tr").first).to_contain_text(busy.show("queue")[0]["reason"])
    shoot(page, "queue")
    page.get_by_role("link", name="Last").click()
    expect(page.locator("tbody tr").last).to_contain_text("sweep-119")
    page.get_by_role("link", name="sweep-119").click()
    expect(page.locator("#view")).to_contain_text("What would help")
    shoot(page, "waiting")
    go(page, "Offers")
    expect(page.locator("#view")).to_contain_text("etl-0")
    shoot(page, "offers")
    go(page, "Shares")
    expect(page.locator("tbody td:first-child")).to_have_text(["ann", "bob", "cleo"])


@in_its_thread
def test_it_is_dark_where_the_system_is_and_fits_a_narrow_screen(busy, visit):
    page = visit(busy.env, viewport={"width": 360, "height": 740}, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 25)")
    for tab in ("Nodes", "Queue", "Containers", "Offers", "Shares"):
        go(page, tab)
        assert page.locator("body").evaluate("() => document.documentElement.scrollWidth") == 360
        shoot(page, f"narrow-{tab.lower()}")


@in_its_thread
def test_the_keyboard_reaches_a_container_and_keeps_its_place_through_refreshes(busy, visit):
    page = visit(busy.env)
    expect(page.locator(".nodes > li")).to_have_count(6)
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Containers")
    page.keyboard.type("/INDEX")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.press("Tab")
    busy.stower("create", "--name=index-too", "host", "true")
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.get_by_role("link", name="index", exact=True)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="index", exact=True)).to_be_focused()


@in_its_thread
def test_markup_stays_text_and_logs_are_live(start_cluster, visit, tmp_path):
    (config := tmp_path / "stower.toml").write_text(
        f"[[node]]\nengine='none'\nlabels.rack='{MARKUP}'"
    )
    cluster = start_cluster(options=[f"--config={config}"])
    script = f"echo '{MARKUP}'; echo é >&2; until [ -e {tmp_path}/go ]; do sleep 0.05; done; "
    script += r"printf '10%%\r'; sleep 0.3; printf '50%%\r\033[1mlater\r\n'; exit 3"
    labels = ["-l", f"{MARKUP[:8]}={MARKUP}", "-l", f"stower.user={MARKUP}", "-e", "KEY=hunter2"]
    cluster.stower("run", "-d", "--name=a", *labels, "host", "sh", "-c", script)
    page = visit(cluster.env)
    for tab in ("Nodes", "Shares", "Containers"):
        go(page, tab)
        expect(page.locator("#view")).to_contain_text(MARKUP)
        expect(page.locator("main img, main b")).to_have_count(0)
    page.get_by_role("link", name="a", exact=True).click()
    expect(page.locator("#output")).to_contain_text(MARKUP)
    expect(page.locator("#output .stderr")).to_have_text("é")
    (tmp_path / "go").touch()
    expect(page.locator("#output")).to_contain_text("later")
    assert "%" not in page.locator("#output").inner_text()
    expect(page.locator("#view")).to_contain_text("exited with 3")
    expect(page.locator("main img, main b")).to_have_count(0)
    shoot(page, "story")
    assert "hunter2" not in str(cluster.api.call("GET", "/dashboard/api/containers/a"))
    go(page, "Containers")
    page.get_by_role("searchbox").fill("failed node-1")
    with page.expect_response("**filter=failed*"):
        pass
    page.get_by_role("link", name="a", exact=True).click()
    cluster.stower("rm", "a")
    expect(page.locator("#view")).to_contain_text("No such container")


@in_its_thread
def test_a_log_reads_the_same_wherever_it_is_cut(start_cluster, visit, tmp_path):
    """Each piece is written only when the page has shown the one before."""
    pieces = [
        ("one \x1b[3", "one "),
        ("1mred\x1b]0;a title", "one red"),
        ("\x07\n10%\r", "one red\n10%"),
        ("\r" * 150_000 + "done\x1b", "one red\ndone"),
        ("[38:5:1m.", "one red\ndone."),
        ("\x1b]a\nb\x07\x1b]last", "one red\ndone.a\nb\x07"),
    ]
    os.mkfifo(pipe := tmp_path / "pipe")
    cluster = start_cluster("name=n1")
    with open(os.open(pipe, os.O_RDWR), "w", newline="") as writer:
        cluster.stower("run", "-d", "--name=a", "host", "cat", pipe)
        page = visit(cluster.env)
        page.goto(f"{page.url}#container?id=a")
        for piece, shown in pieces:
            print(piece, end="", file=writer, flush=True)
            expect(page.locator("#output")).to_have_js_property("textContent", shown)
    expect(page.locator("#output")).to_have_js_property("textContent", f"{shown}last")


@in_its_thread
def test_a_fault_of_the_page_is_not_called_a_disconnection(busy, visit):
    page = visit(busy.env)
    page.route("**/api/queue*", lambda route: route.fulfill(json={"total": 1}))
    page.goto(f"{page.url}#queue")
    expect(page.get_by_role("alert")).to_contain_text("This view cannot be drawn: TypeError")


@in_its_thread
def test_it_says_when_it_is_disconnected_and_recovers(start_cluster, visit):
    cluster = start_cluster("name=n1,cpus=2,memory=1g")
    cluster.stower("run", "-d", "--name=a", "--cpus=1", "host", "sleep", "600")
    page = visit(cluster.env)
    expect(page.locator(".nodes > li")).to_have_count(1)
    cluster.stower("down", "--dir", cluster.folder)
    expect(page.get_by_role("alert")).to_contain_text("Disconnected: no cluster is running")
    shoot(page, "disconnected")
    cluster.up()
    expect(page.get_by_role("alert")).to_be_hidden()
    cluster.signal("up", signal.SIGSTOP)  # Or the master would be back at once.
    cluster.signal("master")
    try:
        expect(page.get_by_role("alert")).to_have_text(
            "Nothing can be started: the master is unreachable"
        )
    finally:
        cluster.signal("up", signal.SIGCONT)
    page.server.terminate()
    expect(page.get_by_role("alert")).to_contain_text("Is `stower dashboard` still running?")


@in_its_thread
def test_a_user_sees_only_their_own_over_tls(visit):
    with Secured("name=n1,cpus=4,memory=1g", options=["--allow=host-processes"]) as cluster:
        ann, bob = cluster.add_user("ann"), cluster.add_user("bob")
        hers = ann.stower(
            "run", "-d", "--name=annsown", "--cpus=1", "host", "sleep", "600"
        ).stdout.strip()
        bob.stower(
            "run", "-d", "--name=bobs", "--cpus=2", "host", "sh", "-c", "echo mine; sleep 600"
        )
        page = visit(bob.env)
        expect(page.locator(".nodes .bar").first.locator("*")).to_have_count(2)
        expect(page.locator("#tabs a")).to_have_text(["Nodes", "Queue", "Containers", "Shares"])
        assert "ann" not in page.locator("main").inner_html()
        home = page.url
        page.goto(f"{home}#container?id=bobs")
        expect(page.locator("#output")).to_have_text("mine")
        for view, words in (
            (f"container?id={hers}", "No such container"),
            ("offers", "only an operator"),
        ):
            page.goto(f"{home}#{view}")
            expect(page.locator("#view")).to_contain_text(words)


def test_it_needs_its_token_only_reads_and_lets_go_of_a_log_with_its_reader(busy):
    with dashboard(busy.env) as (url, process):
        _, token, *_ = urlsplit(url).path.split("/")

        def ask(method, path):
            connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
            connection.request(method, path)
            return connection.getresponse()

        for method, path, status in [
            ("GET", "/", 403),
            ("GET", "/dashboard/api/summary", 403),
            ("GET", f"/{token[:-1]}/dashboard/", 403),
            ("GET", f"/{token}/dashboard/api/summary", 200),
            ("GET", f"/{token}", 303),
            ("GET", f"/{token}/containers/index/json", 404),
            ("GET", f"/{token}/dashboard/%2e%2e/containers/index/json", 400),
            ("GET", f"/{token}/dashboard/api/nodes?page=x", 400),
            ("POST", f"/{token}/containers/index/kill", 501),
        ]:
            with ask(method, path) as response:
                assert response.status == status, path
        with ask(
            "GET", f"/{token}/containers/{busy.inspect('index')['Id']}/logs?stdout=1&follow=1"
        ):
            assert psutil.Process(process.pid).num_threads() > 1
        until(lambda: psutil.Process(process.pid).num_threads() == 1)
