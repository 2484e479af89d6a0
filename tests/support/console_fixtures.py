"""Fixtures for testing the console over HTTP: a real server on loopback, with a synthetic gallery."""

from contextlib import ExitStack, closing

import pytest
from argon2 import PasswordHasher

from edgeface.api.gallery import list_people
from edgeface.console.routes import make_app
from edgeface.review import operators
from edgeface.storage.database import Gallery
from support.console_clients import (
    OperatorClient,
    add_test_operators,
    create_http_client,
    create_synthetic_gallery,
    record_sighting,
    start_console,
)

ANN = "=Ann <b>O'Hara</b> & co/.."  # This name needs escaping in CSV, HTML and paths.


@pytest.fixture(autouse=True)
def fast_password_hasher(monkeypatch):
    """Replace the Argon2 parameters with the cheapest ones."""
    monkeypatch.setattr(operators, "_HASHER", PasswordHasher(1, 8, 1))
    monkeypatch.setattr(operators, "_get_dummy_hash", lambda: operators._HASHER.hash(""))


@pytest.fixture
def store(tmp_path):
    """An open gallery with two people, two operators and one sighting."""
    with closing(Gallery(add_test_operators(create_synthetic_gallery(tmp_path / "g.db", [ANN, "Bob"])))) as gallery:
        record_sighting(gallery, 1, ANN, "Bob", reasons=("blurred",))
        yield gallery


@pytest.fixture
def client_factory(store):
    """A function that returns an `OperatorClient` for an operator's name, or an anonymous HTTP client for none."""
    with start_console(store.path) as url, ExitStack() as stack:

        def create_client(name=None):
            http_client = stack.enter_context(create_http_client(url, verify=False))
            return OperatorClient(http_client, name) if name else http_client

        yield create_client


def list_route_requests(store):
    """Return (method, path) for each GET and POST route, with path parameters that refer to existing records."""
    path_parameters = {
        "id": "1",
        "number": "0",
        "sha256": list_people(store.path)[0].photos[0].sha256,
        "path": "nowhere",
    }
    return [
        (method, route.path_format.format(**path_parameters))
        for route in make_app(None, []).routes
        for method in sorted(route.methods & {"GET", "POST"})
    ]


def get_person_url(store, name):
    """Return the relative URL of the console page for the person called `name`."""
    return next(f"/gallery/person?id={person.id}" for person in list_people(store.path) if person.name == name)
