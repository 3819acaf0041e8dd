"""The server of the labelling page."""

import hashlib
import hmac
import json
import os
import random
import re
import secrets
import socket
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import flask
import waitress
from flask import abort, request
from werkzeug.exceptions import HTTPException

from rlhf_ext._data import STYLES, blocks_of, side_by_side, turn
from rlhf_ext._errors import UserValueError
from rlhf_ext._runs import is_running
from rlhf_ext.feedback._labels import (
    NEWEST,
    STORE_FILE,
    Progress,
    Query,
    Store,
    person_of,
    version_of,
)

_TOKEN_FILE = ".label-token"
_ORDER = 3  # Changes if `order_of` does, so that a pick from before then is refused.
_NO_TOKEN = "This page needs its token. Ask whoever sent you here for the whole link."
_NO_TOKEN_PAGE = f"""<!doctype html><html lang="en"><title>The link is not whole</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark"><h1>The link is not whole</h1><p>{_NO_TOKEN}"""
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def stored_token(folder: Path) -> str:
    """The folder's own token, which is made at the first call. Only its owner can read it."""
    if not (path := folder / _TOKEN_FILE).exists() or not path.read_text("utf-8").strip():
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            print(secrets.token_urlsafe(24), file=file)
        os.replace(file.name, path)
    return path.read_text("utf-8").strip()


def name_of(query: Query) -> str:
    """The query's id in the page: its number, and a digest of its text.

    Without the digest, a tab left open from another folder would label a query it never showed.
    """
    shown = json.dumps([_ORDER, query.prompt, query.responses]).encode()
    return f"{query.id}-{hashlib.sha256(shown).hexdigest()[:16]}"


def order_of(query: Query, who: str) -> list[int]:
    """The order in which `who` sees the responses: their own, and the same after a restart."""
    return random.Random(f"{query.id} {person_of(who)}").sample(
        range(len(query.responses)), len(query.responses)
    )


def _guard(token: str) -> flask.Response | None:
    """Refuses a request that lacks the token, or that comes from another site."""
    cookie = f"rlhf_ext_{request.environ['SERVER_PORT']}"  # A host's ports share their cookies.
    bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
    shown = request.args.get("token") or bearer or request.cookies.get(cookie, "")
    if not hmac.compare_digest(shown.encode(), token.encode()):
        return (
            flask.Response(_NO_TOKEN_PAGE, 401)
            if request.method == "GET"
            else abort(401, _NO_TOKEN)
        )
    if "token" in request.args and request.method == "GET":  # Move it from URL to cookie.
        response = flask.make_response(flask.redirect("/"))
        response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response
    # A form cannot send JSON, and another site's script needs CORS consent, which we never give.
    origin = request.headers.get("Origin")
    if (
        request.method == "POST"
        and origin is not None
        and origin.partition("://")[2] != request.host
    ):
        abort(403, "Other sites may not submit labels.")
    if request.method == "POST" and not request.is_json:
        abort(415, "Expected JSON.")
    return None


def _sent(name: str, kind: type, optional: bool = False) -> Any:
    try:
        body = request.get_json()
    except RecursionError:
        body = None
    if optional and isinstance(body, dict) and name not in body:
        return None
    if not isinstance(body, dict) or type(value := body.get(name)) is not kind:
        abort(400, f"Expected {name}, as {kind.__name__}.")
    if (isinstance(value, int) and abs(value) >= 2**63) or re.search("[\ud800-\udfff]", str(value)):
        abort(400, f"The {name} cannot be stored.")
    return value


def _who() -> str:
    name = " ".join(_sent("labeler", str).split())
    # Persian and Indic names hold joiners, and right-to-left ones may hold marks of direction.
    seen = re.sub("[\u200c-\u200f]", "", name)
    if len(name) > 64 or not seen.strip() or not seen.isprintable():
        abort(400, "A name must be 1 to 64 printable characters.")
    return name


def _status(store: Store, progress: Progress) -> dict[str, Any]:
    """The counts and the run's state. `given` is the number of labels in an export."""
    facts, counts = store.facts(), progress.counts
    state, answers = facts.get("state", "working"), facts.get("answers")
    queries = facts.get("total", counts.asked)
    to_come = max(queries - counts.asked, 0) if state != "done" else 0
    return {
        "mine": progress.own_labels,
        "left": progress.open + to_come,
        "given": progress.labels,
        "total": progress.labels + progress.missing + to_come * (answers or 1),
        # Training waits for a query's first answer only. An evaluation waits for all.
        "enough": not answers and 0 < queries <= counts.answered,
        "run": state if state == "done" or is_running(store.path.parent) else "stopped",
        "instructions": facts.get("instructions"),
        "instructions_id": facts.get("instructions_id", 0),
        "verb": facts.get("verb", "follows"),
    }


def _shown(store: Store, query: Query, who: str) -> dict[str, Any]:
    """A query as the page shows it to `who`."""
    whole = store.conversations(query.id).get(query.id, {})
    turns = whole.get("messages") or [turn("user", query.prompt)]
    responses = [query.responses[i] for i in order_of(query, who)]
    return {
        "id": name_of(query),
        "prompt": query.prompt,
        "turns": blocks_of(turns, whole.get("chat_template_kwargs", {})),
        "responses": responses,
        "marked": side_by_side(responses),
    }


def create_app(store: Store, token: str) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 4096
    app.before_request(lambda: _guard(token))

    @app.after_request
    def harden(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> flask.Response:
        return flask.Response(error.description, error.code, mimetype="text/plain")

    @app.errorhandler(OSError)
    def fail(error: OSError) -> flask.Response:
        return flask.Response(f"Not saved: {error}", 503, mimetype="text/plain")

    def named_query() -> Query:
        name = _sent("query", str)
        id = re.match(r"\d{1,18}-", name)
        query = store.query(int(id[0][:-1])) if id else None
        if query is None or name_of(query) != name:
            abort(404, "That query is not among those now being served, so nothing was saved.")
        return query

    def record(query: Query, best: int | None) -> dict[str, Any]:
        shown, key = _sent("instructions", int, optional=True), _sent("key", str, optional=True)
        if not (
            event := store.answer(query.id, "person", _who(), best, instructions=shown, key=key)
        ):
            abort(409, "You had already answered that one, and your first answer stands.")
        return next_query() | {"event": event}

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("label.html")

    @app.get("/texts.css")
    def styles() -> flask.Response:
        return flask.send_file(STYLES)

    @app.post("/api/status")
    def status() -> dict[str, Any]:
        return _status(store, store.progress_of(_who()))

    @app.post("/api/leave")
    def leave() -> dict[str, Any]:
        store.release(_who())
        return {}

    @app.post("/api/next")
    def next_query() -> dict[str, Any]:
        query, progress = store.next_for(who := _who())
        return {"query": query and _shown(store, query, who), **_status(store, progress)}

    @app.post("/api/label")
    def label() -> dict[str, Any]:
        query, choice = named_query(), _sent("choice", int)
        if choice not in range(len(query.responses)):
            abort(400, "There is no such response.")
        return record(query, order_of(query, _who())[choice])

    @app.post("/api/skip")
    def skip() -> dict[str, Any]:
        return record(named_query(), None)

    @app.post("/api/undo")
    def undo() -> dict[str, Any]:
        named = _sent("event", int, optional=True), _sent("key", str, optional=True)
        try:
            store.undo(named_query().id, _who(), *named)
        except UserValueError as error:
            abort(409, str(error))
        return next_query()

    return app


def serve(
    folder: Path, host: str, port: int, token: str | None, instructions: str | None = None
) -> None:
    """Serves the labelling page for the run in `folder`, until the process is stopped."""
    if port not in range(65536):
        raise UserValueError(f"--port must be from 0 to 65535, got {port}")
    if 0 < version_of(folder / STORE_FILE) < NEWEST and is_running(folder):  # An upgrade breaks it.
        raise UserValueError(f"an earlier release is training in {folder}: stop it, and resume it")
    store = Store(folder)
    app = create_app(store, token := token or stored_token(folder))
    try:
        server: Any = waitress.create_server(app, host=host, port=port)
    except (OSError, ValueError) as error:
        raise OSError(f"could not listen on {host}, port {port}: {error}") from error
    if instructions is not None:
        store.instruct(instructions)
    # A name with several addresses gets a server for each.
    port = getattr(server, "effective_port", None) or server.effective_listen[0][1]
    host = socket.gethostname() if host in ("", "0.0.0.0", "::", "*") else host  # Any address.
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
    print(f"Label at {address}?token={quote(token, safe='')}", flush=True)
    server.run()
