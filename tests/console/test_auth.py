"""Tests of the console's authentication, authorisation, origin checks and TLS."""

import ssl

import pytest
import trustme
from conftest import run_cli
from support.console_clients import (
    PASSWORD,
    OperatorClient,
    create_http_client,
    generate_noise_jpeg,
    record_sighting,
    start_console,
)
from support.console_fixtures import client_factory as client_factory
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.console_fixtures import list_route_requests
from support.console_fixtures import store as store

from edgeface import EdgefaceError
from edgeface.api import console as api
from edgeface.common.errors import UsageError
from edgeface.review import operators

PUBLIC_PATHS = {"/login", "/static/console.css", "/static/icon.svg"}


HTML_HEADERS = {"Accept": "text/html"}


def test_every_non_public_route_requires_login(store, client_factory):
    web_client = client_factory()
    for method, path in list_route_requests(store):
        if path not in PUBLIC_PATHS:
            assert web_client.request(method, path).status_code == 401, path
            assert web_client.request(method, path, headers=HTML_HEADERS).headers["location"] == "/login"
    assert web_client.get("/entries/1", headers=HTML_HEADERS, follow_redirects=True).status_code == 200
    login_response = web_client.post("/login", data={"name": "ben", "password": PASSWORD})
    assert (login_response.headers["location"], "HttpOnly" in login_response.headers["set-cookie"]) == (
        "/entries/1",
        True,
    )
    crop_response = web_client.get("/entries/1/looks/1")
    assert (crop_response.content, crop_response.headers["cache-control"]) == (generate_noise_jpeg((1, 1)), "no-store")


def test_invalid_csrf_tokens_origins_and_hosts_are_rejected(store, client_factory):
    ada, initial_bytes = client_factory("ada"), store.path.read_bytes()
    for path in (path for method, path in list_route_requests(store) if method == "POST" and path != "/login"):
        assert ada.http_client.post(path, data={"days": 1, "token": "é"}).status_code == 403, path
    for headers in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert ada.post("/retention", headers=headers, days=1).status_code == 403
        assert ada.post("/login", headers=headers, name="ben", password=PASSWORD).status_code == 403
        assert ada.get("/entries/1/looks/0", headers=headers).status_code == 403
    assert ada.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}).status_code == 200
    assert ada.get("/login", headers={"Host": "console.example"}).status_code == 400
    assert ada.post("/login", name="x" * 100_000).status_code == 413
    assert store.path.read_bytes() == initial_bytes


def test_reviewer_role_can_only_read_review_and_export(store, client_factory):
    ben = client_factory("ben")
    # Only status 403 is a refusal. Any other status, even 404, means that the request reached the view.
    requests = [request for request in list_route_requests(store) if request[1] not in ("/login", "/logout", "/stream")]
    assert {path for method, path in requests if method == "POST" and ben.post(path).status_code != 403} == {
        "/zone",
        "/queue.csv",
        "/report.zip",
        "/entries/1/review",
        "/entries/1/retract",
        "/entries/1/evidence.zip",
        "/nowhere",
    }
    assert {path for method, path in requests if method == "GET" and ben.get(path).status_code == 403} == {
        "/audit",
        "/gallery/choose-face",
        "/gallery/choose-face/crop",
        "/search",
    }


def test_role_change_applies_to_open_session(store, client_factory):
    ben = client_factory("ben")
    assert ben.get("/audit").status_code == 403
    api.set_operator_role("ben", "administrator", store.path)
    assert ben.get("/audit").status_code == 200


@pytest.mark.parametrize("cause", ["logout", "password", "removal", "time"])
def test_ending_a_session_closes_its_event_stream(store, client_factory, monkeypatch, cause):
    ben = client_factory("ben")
    cookies = dict(ben.http_client.cookies)
    with ben.http_client.stream("GET", "/stream") as stream:
        events = (line for line in stream.iter_lines() if line == "event: gallery")
        next(events)
        record_sighting(store, 2, "Bob")
        next(events)
        if cause == "logout":
            ben.post("/logout")
        elif cause == "password":
            api.set_operator_password("ben", PASSWORD, store.path)
        elif cause == "removal":
            api.remove_operator("ben", store.path)
        else:
            monkeypatch.setattr("edgeface.console.sessions.time", type("FakeTime", (), {"time": lambda: 2**40}))
        assert list(events) == []
    ben.http_client.cookies = cookies
    assert ben.get("/").status_code == 401


def test_login_rate_limit_is_the_same_for_real_and_unknown_names(store, client_factory):
    web_client = client_factory()

    def attempt_login(name, password="a wrong password"):
        return web_client.post("/login", data={"name": name, "password": password}).status_code

    for name in ("ben", "nobody"):
        assert [attempt_login(name) for _ in range(6)] == [401] * 5 + [429]
    assert (attempt_login("ben", PASSWORD), attempt_login("ada", PASSWORD), attempt_login("", "")) == (429, 303, 401)
    api.set_operator_password("ben", PASSWORD, store.path)
    assert attempt_login("ben", PASSWORD) == 303
    assert [attempt_login(f"guess {index}") for index in range(20)] == [401] * 19 + [429]
    assert [record.actor for record in api.audit_log(store.path, action="lockout")] == ["ben"]


def test_non_loopback_host_requires_tls_and_tls_sets_secure_cookie(store, tmp_path):
    with pytest.raises(UsageError, match="needs TLS"):  # The error is raised before any socket is bound.
        api.serve_console(store.path, host="0.0.0.0")
    certificate_authority, ssl_context, pem_path = trustme.CA(), ssl.create_default_context(), tmp_path / "console.pem"
    certificate_authority.configure_trust(ssl_context)
    pem_path.write_text("not a certificate")
    with pytest.raises(EdgefaceError, match="cannot use this certificate"):
        api.serve_console(store.path, port=0, tls_cert=pem_path)
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_path)
    with start_console(store.path, tls_cert=pem_path, names=["127.0.0.1", "Console.Example"]) as url:
        with create_http_client(url, verify=ssl_context) as web_client:
            assert OperatorClient(web_client, "ben").list_entry_ids() == [1]
            assert [cookie.secure for cookie in web_client.cookies.jar] == [True]
            assert web_client.get("/login", headers={"Host": "console.example"}).status_code == 200
        with pytest.raises(EdgefaceError, match="Address already in use"):
            api.serve_console(store.path, port=int(url.split(":")[2].strip("/")))


def test_operators_add_reads_password_from_stdin_and_validates_input(store):
    result = run_cli("operators", "add", "Zoë", "--gallery", store.path, input="pa\u0308ssword of Zoe\r\n")
    assert (result.returncode, api.list_operators(store.path)["Zoë"]) == (0, "reviewer")
    assert operators.verify_password(operators.find_operator(store, "Zoe\u0308"), "p\u00e4ssword of Zoe")
    assert b"ssword of" not in store.path.read_bytes()
    for name, password, message in (("zoe", PASSWORD, "already"), ("cy", "short", "12 to"), ("a\nb", PASSWORD, "name")):
        with pytest.raises(EdgefaceError, match=message):
            api.add_operator(name, password, store.path)
