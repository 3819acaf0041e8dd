"""The labelling page as a labeler meets it, on a desktop and on a phone."""

import functools
import http.server
import json
import signal
import socket
import threading
from urllib.parse import urljoin, urlsplit

import pytest
import waitress

from rlhf_ext._data import as_prompts
from rlhf_ext._runs._locks import locked
from rlhf_ext.feedback._labelers import shuffled_query
from rlhf_ext.feedback._labels import Query, Store
from rlhf_ext.feedback._page._server import create_app, name_of
from tests.browser import OTHER_HOST, SCREENS, chromium, is_on_screen, is_too_wide, is_uncovered
from tests.feedback.helpers import store_of
from tests.feedback.people import Person, chosen, server

pytestmark = pytest.mark.slow
SOURCES = ("policy",) * 4


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(params=SCREENS)
def screen(request):
    return SCREENS[request.param]


@pytest.fixture
def meet(browser, screen):
    """Serves a store from a thread, and gives a person who has its page open."""
    served = []

    def person_at(store, name="a"):
        app = waitress.create_server(create_app(store, "t"), host="127.0.0.1", port=0)
        threading.Thread(target=app.run, daemon=True).start()
        person = Person(browser, f"http://127.0.0.1:{app.effective_port}/?token=t", name, **screen)
        served.append((app, person))
        return person

    yield person_at
    for app, person in served:
        person.page.context.close()
        app.trigger.pull_trigger(app.close)


def test_it_shows_the_runs_total_and_what_the_run_is_doing(meet, tmp_path):
    (store := store_of(tmp_path, 1)).note(total=8, state="waiting")
    with locked(tmp_path):
        person = meet(store)
        assert person.text("run") == "The run is waiting for labels."
        store.note(state="working")
        person.press("1")
        assert "1 of 8" in person.text("counts")
        assert person.page.evaluate("bar.position") == 1 / 8
        assert "New queries will appear" in person.text("idle")
    person.wait_for("#run:has-text('has stopped')")
    assert "will appear" not in person.text("idle")
    store.note(state="done")
    person.wait_for("#idle:has-text('The work is done')")
    assert "0 left" in person.text("counts")


def test_it_says_when_the_work_is_done_and_every_control_suits_a_finger(meet, tmp_path):
    (store := store_of(tmp_path, 1)).note(total=1)
    with locked(tmp_path):
        person = meet(store)
        heights = "all => all.map(one => one.getBoundingClientRect().height)"
        assert min(person.page.locator("button:visible").evaluate_all(heights)) >= 44
        person.press("1")
        assert "The work is done" in person.text("idle")
    store.note(state="done")
    person.press("u")
    assert "The run is done, so a label can no longer be taken back" in person.text("notice")
    assert len(store.answers()) == 1


def test_undo_takes_the_last_pick_of_its_own_tab(meet, tmp_path):
    first = meet(store := store_of(tmp_path, 4))
    first.press("1")
    first.settle()
    second = meet(store)
    kept = second.press("2")
    second.settle()
    first.page.reload()
    first.press("u")
    assert first.text("prompt") == "prompt 0"
    assert chosen(store) == [kept]
    assert first.page.is_disabled("#undo")


def test_a_label_keeps_the_instructions_that_were_shown(meet, tmp_path):
    (store := store_of(tmp_path, 2)).instruct("Kind?")
    person = meet(store)
    person.read()
    store.instruct("Funny?")
    person.page.keyboard.press("1")
    assert (person.text("instructions"), person.text("notice")) == (
        "Funny?",
        "The instructions have changed.",
    )
    person.press("1")
    person.settle()
    assert [answer.instructions for answer in store.answers()] == ["Kind?", "Funny?"]


def test_a_pick_outlives_a_reload_and_a_new_token_off_loopback(browser, tmp_path):
    """The server listens on every address, and the browser knows it by a name that is not local."""
    store = store_of(tmp_path, 3)
    with server(tmp_path, 0, "--host=0.0.0.0") as process:
        link = urlsplit(process.address)
        assert link.hostname == socket.gethostname().lower()
        address = f"http://{OTHER_HOST}:{link.port}/"
        assert browser.new_page().goto(address).status == 401
        person = Person(browser, f"{address}?{link.query}", "a")
        assert not person.page.evaluate("isSecureContext")
    picked = [person.press("1")]
    person.page.wait_for_selector("#notice:has-text('Still trying')")
    person.page.goto("about:blank")
    with server(tmp_path, link.port, "--host=0.0.0.0") as again:
        assert again.address == process.address
        person.page.goto(address)
        person.page.wait_for_selector("#prompt:has-text('prompt 1')")
        assert chosen(store) == picked
        person.read()
    with server(tmp_path, link.port, "--host=0.0.0.0", "--token=new"):
        person.page.route("**/api/status", lambda route: route.fulfill(json={}))
        picked.append(("a", person.page.locator("#responses .text").first.inner_text()))
        person.page.keyboard.press("1")
        person.page.wait_for_selector("#notice:has-text('needs its token')")
        person.page.goto(f"{address}?token=new")
        person.page.wait_for_selector("#prompt:has-text('prompt 2')")
        assert chosen(store) == picked
        person.press("u")
        assert person.text("prompt") == "prompt 1"


def test_a_long_query_and_the_notice(meet, tmp_path):
    store, long = Store(tmp_path, create=True), "word " * 900 + "x" * 300
    store.add([Query(i, long, tuple(long + x for x in "abcd"), SOURCES) for i in range(2)])
    person = meet(store)
    assert not is_too_wide(person.page)
    person.read()
    person.page.evaluate("document.getElementById('prompt').scrollTop = 500")
    person.page.locator("#responses button").last.click()
    person.settle()
    assert is_on_screen(person.page, "#prompt")
    assert person.page.evaluate("document.getElementById('prompt').scrollTop") == 0
    person.page.locator("#responses button").last.click()
    assert "too soon" in person.text("notice")
    assert person.page.evaluate("scrollY") > 500
    assert is_on_screen(person.page, "#notice")


def test_no_key_acts_on_what_nobody_saw(meet, tmp_path):
    person = meet(store := store_of(tmp_path, 5))
    picked = [person.press("1")]
    for key in "1s":
        person.settle()
        person.wait(200)
        person.page.keyboard.press(key)
    assert "did not count" in person.text("notice")
    picked += [person.press("2"), person.press("3")]
    person.settle()
    person.page.click("#undo")
    assert f"Took back your pick “\u2068{picked.pop()[1]}\u2069”" in person.text("notice")
    person.page.keyboard.press("u")
    for key in ("Space", "Enter"):
        person.press(key)
    person.settle()
    assert chosen(store) == picked
    person.press("s")
    person.press("u")
    assert person.text("notice") == "Took back your skip."


def test_a_new_name_gets_the_open_query(meet, tmp_path):
    person = meet(store := store_of(tmp_path, 1))
    person.page.click("#leave")
    person.sign_in("علی\u200cنقی")
    assert person.text("prompt") == "prompt 0"
    picked = person.press("4")
    person.settle()
    assert chosen(store) == [picked]


def test_a_chat_shows_each_turn_and_opens_at_its_question(meet, tmp_path):
    call = {"function": {"name": "add", "arguments": {"a": "<b>"}}}
    turns = [
        {"role": "system", "content": "Be brief. " * 60},
        {"role": "user", "content": "An earlier question.\n" * 20},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": "<i>3</i>"},
        {"role": "assistant", "content": "user: not a turn"},
        {"role": "user", "content": "The real question?"},
    ]
    (prompt,) = as_prompts([{"prompt": turns, "tools": [{"name": "add"}]}])
    (store := Store(tmp_path, create=True)).instruct("Which helps most? " * 12)
    store.add([shuffled_query(0, prompt, list("abcd"), [], 1, 0)])
    page = meet(store).page
    titles = ["tools", "system", "user", "assistant", "tool: add", "assistant", "user"]
    assert page.locator(".role").all_text_contents() == titles
    shown = [page.inner_text(f"#prompt .{kind}") for kind in ("aside", "call", "result")]
    assert shown == ["Hm.", 'add({"a": "<b>"})', "<i>3</i>"]
    assert page.locator("b, i").count() == 0
    assert is_uncovered(page, ".turn:last-child .text")
    assert "earlier turns" in page.inner_text("#earlier")


def test_responses_that_look_alike_can_be_told_apart(meet, tmp_path):
    start = "The same long start. " * 5
    sets = [
        ("a b", "a  b", "a b ", "a b"),
        [f"{start}{x}" for x in "wxyz"],
        ["if a:\n    b", *"xyz"],
    ]
    store = Store(tmp_path, create=True)
    store.add([Query(i, "p", tuple(texts), SOURCES) for i, texts in enumerate(sets)])
    person = meet(store)
    texts = person.page.locator("#responses .text")
    assert sorted(texts.all_text_contents()) == sorted(sets[0])
    assert len({one.screenshot() for one in texts.all()}) == 3
    assert person.page.locator(".twin").count() == 1
    person.press("1")
    assert "grey" in person.text("hint")
    assert person.page.locator(".shared").all_text_contents() == [start] * 4
    person.press("1")
    person.settle()
    assert "monospace" in texts.first.evaluate("text => getComputedStyle(text).fontFamily")


def test_selecting_words_is_no_pick(meet, tmp_path):
    (store := Store(tmp_path, create=True)).add([Query(0, "p", ("some words " * 3,) * 4, SOURCES)])
    (person := meet(store)).read()
    text, mouse = person.page.locator("#responses .text").first, person.page.mouse
    box = text.bounding_box()
    mouse.move(box["x"] + 2, box["y"] + 10)
    mouse.down()
    mouse.move(box["x"] + 90, box["y"] + 10, steps=4)
    mouse.up()
    assert "some" in person.page.evaluate("getSelection().toString()")
    text.click(position={"x": 150, "y": 10})  # It only clears the selection.
    person.read()
    text.dblclick(position={"x": 20, "y": 10})
    person.read()
    text.click(position={"x": 150, "y": 10})
    person.read()
    assert not store.answers()
    text.click(position={"x": 190, "y": 10})
    person.wait(400)
    assert "1 labelled" in person.text("counts")


def test_undo_in_a_duplicated_tab_and_of_a_pick_that_is_gone(meet, tmp_path):
    person = meet(store := store_of(tmp_path, 4))
    picked = [person.press("1"), person.press("2")]
    person.settle()
    with person.page.expect_popup() as opened:  # It gets a copy of the tab's storage.
        person.page.evaluate("window.open(location.href)")
    opened.value.wait_for_selector("#desk")
    opened.value.keyboard.press("u")
    assert "nothing to take back" in opened.value.inner_text("#notice")
    assert chosen(store) == picked
    store.undo(1, "a")
    person.press("u")
    assert "taken back already" in person.text("notice")
    person.press("u")
    assert "Took back" in person.text("notice")
    assert chosen(store) == []


def test_a_notice_covers_no_control_and_a_broken_link_is_legible(meet, tmp_path):
    store = Store(tmp_path, create=True)
    store.add([Query(i, "p", tuple(x * 900 for x in "abcd"), SOURCES) for i in range(2)])
    person = meet(store)
    person.press("1")
    person.press("u")
    assert "Took back" in person.text("notice")
    for place in (0, 9999):
        person.page.evaluate(f"scrollTo(0, {place})")
        assert all(is_uncovered(person.page, name) for name in ("#undo", "#skip", "#notice"))
    assert is_uncovered(person.page, ".response:last-child .text", at_end=True)
    person.page.context.clear_cookies()
    person.page.reload()
    assert "Ask whoever sent you here for the whole link" in person.page.inner_text("p")
    assert person.page.evaluate("innerWidth") == person.page.viewport_size["width"]


def test_blank_responses_and_an_azerty_keyboard(meet, tmp_path):
    store = Store(tmp_path, create=True)
    store.add([Query(0, "p", ("\n\n\n", " ", "\u200b", ""), SOURCES)])
    person = meet(store)
    marks = "all => all.map(one => getComputedStyle(one, '::after').content)"
    assert person.page.locator("#responses .text").evaluate_all(marks) == ['"(blank)"'] * 4
    assert len({one.screenshot() for one in person.page.locator("#responses .text").all()}) == 4
    person.read()
    person.page.dispatch_event("body", "keydown", {"key": "é", "code": "Digit2"})
    assert "1 labelled" in person.text("counts")


def test_instructions_and_a_server_that_hangs_and_dies(browser, screen, tmp_path):
    (store := store_of(tmp_path, 4)).note(verb="continues")
    with server(tmp_path, 0, "--instructions=Which is <i>kindest</i>?") as process:
        person = Person(browser, process.address, "a", **screen)
        assert person.text("instructions") == "Which is <i>kindest</i>?"
        assert "Each text below continues this prompt" in person.text("hint")
        person.read()
        process.send_signal(signal.SIGSTOP)
        picked = person.press("1")
        person.wait_for("#notice:has-text('Still trying to save your pick of 1')")
        assert person.page.locator("#desk button:enabled").count() == 0
        for key in "2u":
            person.page.evaluate("notice.textContent = ''")
            person.page.keyboard.press(key)
            assert "That did not count" in person.page.inner_text("#notice")
        process.send_signal(signal.SIGCONT)
        person.settle()
        assert chosen(store) == [picked]
        assert store.answers()[0].instructions == "Which is <i>kindest</i>?"
    person.wait_for("#notice:has-text('does not answer')")
    assert person.page.locator("#desk button:enabled").count() == 0
    person.page.keyboard.press("u")
    assert "That did not count" in person.text("notice")


def test_two_people_in_a_browser_and_a_server_that_is_killed(browser, tmp_path):
    markup = "<img src=x onerror=\"document.title='run'\"></span>'); DROP TABLE answers; --"
    store = store_of(tmp_path, 12)
    store.add([Query(12, markup, tuple(markup + x for x in "abcd"), ("policy",) * 4)])
    with server(tmp_path) as process:
        address = process.address
        people = first, second = [Person(browser, address, name) for name in ("a", "<b>")]
        # Its polls go on succeeding, so that it learns of the server's death from a pick.
        first.page.route("**/api/status", lambda route: route.fulfill(json={}))
        picked = [person.press(key) for key in "123" for person in people]
        first.read()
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
    assert ": 3 labelled" in first.page.inner_text("#counts")

    with server(tmp_path, urlsplit(address).port):
        for person in people:
            person.wait_for("body[aria-busy=false]")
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
                send, [urljoin(address, "api/label"), {"method": "POST", "body": body, **options}]
            )
        other.shutdown()
    assert "other" not in {answer.labeler for answer in Store(folder).answers()}
