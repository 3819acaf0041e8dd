import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from build_tools.graph import ROOT
from rlhf_ext._cli import main
from rlhf_ext._data import as_prompts
from rlhf_ext.feedback._labelers import shuffled_query
from rlhf_ext.feedback._labels import Counts, Progress, Query, Store, _database, _store, read_labels
from rlhf_ext.feedback._page._server import create_app, name_of, stored_token
from tests.feedback.helpers import as_text, store_of
from tests.feedback.people import chosen


def client_of(store, token="secret", signed_in=True):
    client = create_app(store, token).test_client()
    if signed_in:
        client.get(f"/?token={token}")

    def act(action, who="a", query=None, **body):
        named = {} if query is None else {"query": name_of(store.query(query))}
        return client.post(f"/api/{action}", json={"labeler": who, **named, **body})

    client.act = act
    return client


def test_label_undo_and_skip(tmp_path):
    client = client_of(store := store_of(tmp_path, 3))
    shown = client.act("next").json["query"]
    assert set(shown) == {"id", "prompt", "turns", "responses", "marked"}
    assert client.act("next", "b").json["query"]["prompt"] == "prompt 1"
    for _ in range(2):
        state = client.act("label", query=0, choice=2).json
    assert (state["query"]["prompt"], state["event"]) == ("prompt 2", 1)
    assert (state["mine"], state["left"], state["given"], state["total"]) == (1, 2, 1, 3)
    assert client.act("label", query=0, choice=1).status_code == 409
    assert client.act("undo", "b", query=0).status_code == 409
    assert chosen(store) == [("a", shown["responses"][2])]
    assert store.answers()[0].kind == "person"

    assert client.act("skip", query=2).json["query"] is None
    assert store.counts() == Counts(made=3, answered=1, skipped=1, waiting=1)
    for _ in range(2):
        assert client.act("undo", query=2, key="k").json["query"]["prompt"] == "prompt 2"
    assert "taken back already" in client.act("undo", query=2, key="another").text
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
    assert store.next_for("a")[0] == store.next_for("b")[0] is not None


def test_many_at_once_share_the_queries(tmp_path):
    store = store_of(tmp_path, 40)

    def work(who):
        while query := store.next_for(who)[0]:
            store.answer(query.id, "person", who, 0)

    list(ThreadPoolExecutor(4).map(work, "abcd"))
    assert [answer.query.id for answer in store.answers()] == list(range(40))


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"headers": {"Origin": "http://localhost:1"}}, 403),
        ({"headers": {"Origin": "null"}}, 403),
        ({"headers": {"Host": "site.example", "Origin": "http://site.example"}}, 401),
        ({"content_type": "text/plain"}, 415),
        ({"headers": {"Origin": "http://["}}, 403),
        ({"data": "[]"}, 400),
        ({"choice": 4}, 400),
        ({"labeler": " "}, 400),
        ({"labeler": "\u200c"}, 400),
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


def test_without_the_token_no_route_answers(tmp_path):
    client = client_of(store := store_of(tmp_path, 1), "sésame", signed_in=False)
    body = {"labeler": "a", "query": name_of(store.query(0)), "choice": 0}
    routes = [
        rule.rule.replace("<path:filename>", "label.js")
        for rule in client.application.url_map.iter_rules()
    ]
    assert len(routes) == 9
    for route, method, guess in itertools.product(
        routes, ("GET", "POST"), ("", "?token=", "?token=no")
    ):
        assert client.open(route + guess, method=method, json=body).status_code == 401
    assert store.answers() == []
    assert client.get("/?token=sésame", follow_redirects=True).status_code == 200
    assert client.act("next").status_code == 200


def test_a_folder_keeps_its_token_from_other_users(tmp_path):
    (other := tmp_path / "other").mkdir()
    assert stored_token(tmp_path) == stored_token(tmp_path) != stored_token(other)
    assert (tmp_path / ".label-token").stat().st_mode & 0o077 == 0


def test_taking_back_adds_an_event_and_rewrites_none(tmp_path):
    client = client_of(store := store_of(tmp_path, 1))
    first = client.act("label", query=0, choice=0, key="k").json["event"]
    before = store.answers()
    client.act("undo", query=0, event=first)
    client.act("label", query=0, choice=0, key="k")  # A late copy of the pick.
    assert store.answers() == []
    client.act("label", query=0, choice=1)
    assert client.act("undo", query=0, event=first).status_code == 409  # And of the undo.
    assert [store.answers(event) == before for event in (1, 2, 3)] == [True, False, False]
    assert len(store.answers()) == 1
    for change in ("DELETE FROM events", "UPDATE events SET best = 0"):
        with pytest.raises(OSError, match="only ever added"), store._open(write=True) as db:
            db.execute(change)


def test_undo_shows_the_query_again_until_the_run_is_done(tmp_path):
    client = client_of(store := store_of(tmp_path, 2))
    for who in "ab":
        client.act("label", who, query=0, choice=0)
    assert client.act("undo", query=0).json["query"]["prompt"] == "prompt 0"
    store.note(state="done")
    refusal = client.act("undo", "b", query=0)
    assert (refusal.status_code, len(store.answers())) == (409, 1)
    assert "The run is done" in refusal.text


def test_a_name_in_any_case_is_one_person(tmp_path):
    client = client_of(store := store_of(tmp_path, 2, wanted=2))
    assert client.act("next", "Ann").json["query"] == client.act("next", "ann").json["query"]
    client.act("label", "Ann", query=0, choice=0)
    assert client.act("label", "ann", query=0, choice=1).status_code == 409
    assert client.act("label", " ANN", query=1, choice=1).json["mine"] == 2
    assert {answer.labeler for answer in store.answers()} == {"Ann"}


def test_the_total_counts_every_answer(tmp_path):
    client = client_of(store := store_of(tmp_path, 3))
    store.note(total=2)
    for query in range(3):
        state = client.act("label", query=query, choice=0).json
    assert (state["mine"], state["given"], state["total"]) == (3, 3, 3)
    store.note(total=3)
    store.want(3)
    states = [client.act("status", who).json for who in "ab"]
    assert [(x["left"], x["given"], x["total"]) for x in states] == [(0, 3, 9), (3, 3, 9)]


def test_a_folder_without_labels(tmp_path, capsys):
    assert main(["label", str(tmp_path)]) == 1
    assert "has no labels.db" in capsys.readouterr().err
    (tmp_path / "labels.db").write_text("not a database, but long enough to be read as one" * 9)
    assert main(["label", str(tmp_path)]) == 1
    assert "not a database" in capsys.readouterr().err


def test_json_nested_too_deeply(tmp_path):
    options = {"data": "[" * 2000 + "]" * 2000, "content_type": "application/json"}
    assert client_of(store_of(tmp_path, 1)).post("/api/next", **options).status_code == 400


def counts_for(client, who):
    state = client.act("next", who).json
    return bool(state["query"]), *(state[key] for key in ("mine", "left", "given", "total"))


def test_a_skip_that_is_replaced_and_then_undone(tmp_path):
    client = client_of(store := store_of(tmp_path, 2))
    store.note(total=2)
    client.act("skip", query=0)
    assert counts_for(client, "a") == (True, 0, 2, 0, 2)
    store.add([Query(2, "new", ("a", "b"), ("policy",) * 2)])
    assert counts_for(client, "a") == (True, 0, 2, 0, 2)
    client.act("undo", query=0)
    assert counts_for(client, "a") == (True, 0, 3, 0, 3)
    for query in range(3):
        client.act("label", query=query, choice=0)
    assert counts_for(client, "a") == (False, 3, 0, 3, 3)


def test_nothing_is_left_for_one_who_comes_after_a_skip_was_made_up_for(tmp_path):
    client = client_of(store := store_of(tmp_path, 2))
    store.note(total=1)
    client.act("skip", query=0)
    client.act("label", query=1, choice=0)
    assert counts_for(client, "late") == (False, 0, 0, 1, 1)


def test_a_program_fills_the_place_of_an_answer_that_was_taken_back(tmp_path):
    (store := store_of(tmp_path, 1, wanted=3)).answer(0, "person", "a", None)
    for turns in (range(2), range(2, 3)):
        assert [own for _, own in store.unfinished(9)] == [turns]
        for turn in turns:
            store.answer(0, "function", "f", 0, turn)
        assert store.unfinished(9) == []
        if not turns.start:
            store.undo(0, "a")


def test_a_label_that_the_last_reward_model_has_read_cannot_be_taken_back(tmp_path):
    client = client_of(store := store_of(tmp_path, 4))
    for query in (0, 1):
        client.act("label", query=query, choice=0)
    assert store.keep(0, store.mark(0, 0, 2), is_last_round=False)
    last = store.mark(1, 1, 1)
    assert client.act("undo", query=1).status_code == 200
    assert not store.keep(1, last, is_last_round=True), "that model would read what was undone"
    assert store.keep(1, store.mark(1, 1, 1), is_last_round=True)
    client.act("label", query=2, choice=0)
    assert store.keep(2, store.mark(2, 1, 1), is_last_round=True)
    assert "too late for this run" in client.act("undo", query=0).text
    assert client.act("undo", query=2).status_code == 200
    assert [answer.query.id for answer in store.answers()] == [0]


def test_each_label_keeps_the_instructions_that_it_was_given_under(tmp_path):
    store = store_of(tmp_path, 3)
    for query, text in enumerate([None, "Kind?", "Funny?"]):
        if text:
            store.instruct(text)
        store.answer(query, "person", "a", 0)
    assert main(["label", str(tmp_path), f"--export={tmp_path}/l.json"]) == 0
    rows = json.loads((tmp_path / "l.json").read_text())
    assert [row.get("instructions") for row in rows] == [None, "Kind?", "Funny?"]
    assert list(map(as_text, read_labels(tmp_path / "l.json", None))) == [
        a.label() for a in store.answers()
    ]


def test_an_export_holds_a_whole_conversation(tmp_path):
    (prompt,) = as_prompts([{"system": "s", "prompt": "q", "tools": [{"name": "add"}]}])
    (store := Store(tmp_path, create=True)).add([shuffled_query(0, prompt, ["a", "b"], [], 1, 0)])
    store.answer(0, "person", "a", 0)
    assert main(["label", str(tmp_path), f"--export={tmp_path}/l.jsonl"]) == 0
    found = read_labels(tmp_path / "l.jsonl", None)[0].prompt
    assert (found.turns, found.options, found.unread) == (prompt.turns, prompt.options, [])


@pytest.mark.parametrize("name", ["l.csv", "l.TSV", "l.parquet", "l.jsonl.gz"])
def test_an_export_is_what_its_name_says_or_is_refused(tmp_path, capsys, name):
    store_of(tmp_path, 1)
    assert main(["label", str(tmp_path), f"--export={tmp_path / name}"]) == 1
    assert "writes .jsonl or .json" in capsys.readouterr().err
    assert not (tmp_path / name).exists()


def schema_of(store):
    with store._open() as db:
        names = db.execute("SELECT type, name FROM sqlite_master ORDER BY name").fetchall()
        return [(*one, db.execute(f"PRAGMA table_info({one[1]})").fetchall()) for one in names]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_stored_store_is_upgraded_whole(tmp_path, version):
    shutil.copy(ROOT / "tests" / "formats" / f"feedback_v{version}" / "labels.db", tmp_path)
    (tmp_path / "new").mkdir()
    stored = (tmp_path / "labels.db").read_bytes()
    answers = Store(tmp_path, upgrade=False).answers()
    assert (tmp_path / "labels.db").read_bytes() == stored
    store = Store(tmp_path)
    assert store.answers() == answers
    assert store.counts().answered == len({answer.query.id for answer in answers})
    (person,) = (answer for answer in answers if answer.kind == "person")
    assert store.progress_of(person.labeler).own_labels == 1
    store.note(state="working")
    store.undo(person.query.id, person.labeler)
    assert store.progress_of(person.labeler).own_labels == 0
    assert schema_of(store) == schema_of(Store(tmp_path / "new", create=True))


def test_the_upgrade_gives_no_event_the_id_of_an_answer_that_was_deleted(tmp_path):
    shutil.copy(ROOT / "tests" / "formats" / "feedback_v2" / "labels.db", tmp_path)
    with _database.transaction(tmp_path / "labels.db", write=True) as db:
        last, query = db.execute("SELECT max(id), query FROM answers").fetchone()
        db.execute("DELETE FROM answers WHERE id = ?", (last,))
    assert Store(tmp_path).answer(query, "person", "new", 0) == last + 1


def test_the_counts_match_a_recount(tmp_path):
    store, chance, given = store_of(tmp_path, 0), random.Random(0), {}
    wanted = [1, 2, 1, 1, 3, 1]
    store.add([Query(id, "p", ("a", "b"), ("policy",) * 2, n) for id, n in enumerate(wanted)])
    for _ in range(150):
        who, query = chance.choice("abc"), chance.randrange(6)
        if chance.random() < 0.7 and (query, who) in given:
            store.undo(query, who)
            del given[query, who]
        elif chance.random() < 0.6:
            best = chance.choice([None, 1, 1])
            store.answer(query, "person", who, given.setdefault((query, who), best))
        picks = [[best for (q, _), best in given.items() if q == query] for query in range(6)]
        missing = [max(n - len(some), 0) for n, some in zip(wanted, picks, strict=True)]
        skipped = sum(bool(some) and 1 not in some for some in picks)
        counts = Counts(6, sum(1 in some for some in picks), skipped, sum(map(bool, missing)))
        left = [q for q in range(6) if missing[q] and (q, who) not in given]
        mine = sum(b == 1 for (_, w), b in given.items() if w == who)
        store.release(who)
        assert store.progress_of(who) == Progress(
            counts, len(store.answers()), sum(missing), mine, len(left), min(left, default=None)
        )
        assert [q.id for q, _ in store.unfinished(9)] == [q for q in range(6) if missing[q]]
