import contextlib
import functools
import http.server
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from build_tools.graph import ROOT
from rlhf_ext._cli import main
from rlhf_ext.feedback._labels import Counts, Query, Store, _store
from rlhf_ext.feedback._page._server import create_app, name_of, token_for
from tests.browser import chromium
from tests.feedback.helpers import store_of


def client_of(store, token=None):
    client = create_app(store, token).test_client()

    def act(action, who="a", query=None, **body):
        named = {} if query is None else {"query": name_of(store.query(query))}
        return client.post(f"/api/{action}", json={"labeler": who, **named, **body})

    client.act = act
    return client


def chosen(store):
    return sorted((a.labeler, a.query.responses[a.best]) for a in store.answers())


def test_label_undo_and_skip(tmp_path):
    client = client_of(store := store_of(tmp_path, 3))
    shown = client.act("next").json["query"]
    assert set(shown) == {"id", "prompt", "responses"}
    assert client.act("next", "b").json["query"]["prompt"] == "prompt 1"
    for _ in range(2):
        state = client.act("label", query=0, choice=2).json
    assert (state["query"]["prompt"], state["last"]) == ("prompt 2", shown["id"])
    assert (state["mine"], state["asked"]) == (1, 3)
    assert client.act("label", query=0, choice=1).status_code == 409
    client.act("undo", "b", query=0)
    assert chosen(store) == [("a", shown["responses"][2])]
    assert store.answers()[0].kind == "person"

    assert client.act("skip", query=2).json["query"] is None
    assert store.counts() == Counts(made=3, answered=1, skipped=1, waiting=1)
    for _ in range(2):
        assert client.act("undo", query=2).json["query"]["prompt"] == "prompt 2"
    assert client.act("undo", query=0).json["query"] == shown
    assert store.answers() == []


def test_a_repeated_query_goes_to_different_people_in_different_orders(tmp_path):
    client = client_of(store_of(tmp_path, 1, wanted=5))
    shown = [client.act("next", who).json["query"] for who in "abcdef"]
    assert shown.pop() is None
    assert len({tuple(query["responses"]) for query in shown}) > 2
    assert client.act("label", query=0, choice=0).json["query"] is None


def test_a_query_left_open_goes_to_someone_else(tmp_path, monkeypatch):
    store = store_of(tmp_path, 1)
    monkeypatch.setattr(_store, "_LEASE_SECONDS", -1)
    assert store.next_for("a") == store.next_for("b") is not None


def test_many_at_once_share_the_queries(tmp_path):
    store = store_of(tmp_path, 40)

    def work(who):
        while query := store.next_for(who):
            store.answer(query.id, "person", who, 0)

    list(ThreadPoolExecutor(4).map(work, "abcd"))
    assert [answer.query.id for answer in store.answers()] == list(range(40))


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"headers": {"Origin": "http://localhost:1"}}, 403),
        ({"headers": {"Origin": "null"}}, 403),
        ({"headers": {"Host": "site.example", "Origin": "http://site.example"}}, 403),
        ({"content_type": "text/plain"}, 415),
        ({"headers": {"Origin": "http://["}}, 403),
        ({"data": "[]"}, 400),
        ({"choice": 4}, 400),
        ({"labeler": " "}, 400),
        ({"query": "99999999999999999999-0"}, 404),
        ({"query": name_of(Query(0, "of another folder", tuple("abcd"), ()))}, 404),
        ({}, 200),
    ],
)
def test_only_a_sound_request_from_the_page_is_stored(tmp_path, request_, status):
    client = client_of(store := store_of(tmp_path, 1))
    body = {"labeler": "a", "query": name_of(store.query(0)), "choice": 0}
    data = json.dumps({key: request_.get(key, value) for key, value in body.items()})
    options = {key: value for key, value in request_.items() if key not in body}
    usual = {"data": data, "content_type": "application/json"}
    assert client.post("/api/label", **usual | options).status_code == status
    assert len(store.answers()) == (status == 200)


def test_off_loopback_it_demands_a_token(tmp_path):
    assert [token_for(host, None) for host in ("127.0.0.1", "::1", "localhost")] == [None] * 3
    assert len({token_for(host, "") for host in ("0.0.0.0", "::", "", "lab.example")} - {None}) == 4
    client = client_of(store_of(tmp_path, 1), "sésame")
    for response in (client.get("/"), client.get("/?token=no"), client.act("next")):
        assert response.status_code == 401
    assert client.get("/?token=sésame", follow_redirects=True).status_code == 200
    assert client.act("next").status_code == 200


def test_a_folder_without_labels(tmp_path, capsys):
    assert main(["label", str(tmp_path)]) == 1
    assert "has no labels.db" in capsys.readouterr().err
    (tmp_path / "labels.db").write_text("not a database, but long enough to be read as one" * 9)
    assert main(["label", str(tmp_path)]) == 1
    assert "not a database" in capsys.readouterr().err


@contextlib.contextmanager
def server(folder, port):
    command = [sys.executable, "-m", "rlhf_ext", "label", str(folder), f"--port={port}"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


class Person:
    def __init__(self, browser, address, name):
        self.page, self.name = browser.new_context().new_page(), name
        self.page.goto(address)
        self.page.fill("#name", name)
        self.page.keyboard.press("Enter")
        self.page.wait_for_selector("#responses button")

    def press(self, key):
        """What a number key picks."""
        self.settle()
        texts = self.page.locator("#responses .text").all_text_contents()
        self.page.keyboard.press(key)
        return (self.name, texts[int(key) - 1]) if key.isdigit() else None

    def settle(self):
        self.page.wait_for_selector("body[aria-busy=false]")


@pytest.mark.slow
def test_two_people_in_a_browser_and_a_server_that_is_killed(tmp_path):
    markup = "<img src=x onerror=\"document.title='run'\"></span>'); DROP TABLE answers; --"
    store = store_of(tmp_path, 12)
    store.add([Query(12, markup, tuple(markup + x for x in "abcd"), ("policy",) * 4)])
    with chromium() as browser:
        with server(tmp_path, 0) as address:
            people = first, second = [Person(browser, address, name) for name in ("a", "<b>")]
            picked = [person.press(key) for key in "123" for person in people]
            first.settle()
            first.page.locator("#responses button").first.click(click_count=2, delay=300)
            first.press("u")
            first.settle()
            second.settle()

            # The label is committed, and the server dies before its reply arrives.
            second.page.route("**/api/label", lambda route: (route.fetch(), route.abort()), times=1)
            picked.append(second.press("4"))
            second.page.wait_for_selector("#notice:has-text('does not answer')")
        assert chosen(store) == sorted(picked)

        # With no server, the page does not move on.
        shown = first.page.inner_text("#prompt")
        picked.append(first.press("1"))
        first.page.wait_for_selector("#notice:has-text('does not answer')")
        first.page.keyboard.press("2")
        assert first.page.inner_text("#prompt") == shown
        assert "a: 3 labelled" in first.page.inner_text("#counts")

        with server(tmp_path, address.rstrip("/").rsplit(":", 1)[1]):
            second.settle()
            picked += [person.press(key) for key in "12" for person in people]
            first.settle()
            second.settle()
            last, idle = people if first.page.is_visible("#query") else people[::-1]
            assert last.page.inner_text("#prompt") == markup
            assert last.page.locator("img, b").count() == 0
            assert idle.page.is_visible("#idle")
            assert_other_sites_cannot_submit(browser, address, tmp_path)
            picked.append(last.press("3"))
            last.settle()
            assert "13 of 13" in last.page.inner_text("#counts")
    assert chosen(Store(tmp_path)) == sorted(picked)
    assert len({text[:-1] for _, text in picked}) == 13


def assert_other_sites_cannot_submit(browser, address, folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        (page := browser.new_page()).goto(f"http://127.0.0.1:{other.server_port}/")
        body = json.dumps(
            {"labeler": "other", "query": name_of(Store(folder).query(12)), "choice": 0}
        )
        for options in ({"mode": "no-cors"}, {"headers": {"Content-Type": "application/json"}}):
            send = "([url, options]) => fetch(url, options).then(() => 0, () => 0)"
            page.evaluate(
                send, [f"{address}api/label", {"method": "POST", "body": body, **options}]
            )
        other.shutdown()
    assert "other" not in {answer.labeler for answer in Store(folder).answers()}
