"""Tests that uploaded photos are not written to the system's temporary directory."""

import os
import tempfile

from conftest import COLLINS
from support.console_clients import OperatorClient, add_test_operators, create_http_client, start_console
from support.console_fixtures import fast_password_hasher as fast_password_hasher
from support.file_events import assert_no_file_written

from edgeface.media.images import encode_jpeg


def test_large_upload_is_enrolled_without_the_temporary_directory(gallery, tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "system-tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    photo = encode_jpeg(COLLINS) + bytes(2**21)  # Starlette's default is to spool an upload of over 1 MiB.
    with start_console(add_test_operators(gallery)) as url, create_http_client(url) as web_client:
        client = OperatorClient(web_client, "ada")
        os.utime(temporary_directory, (0, 0))  # Creating a subdirectory would update the mtime.
        with assert_no_file_written(temporary_directory):
            response = client.post("/gallery/enrol", [("photos", ("a.jpg", photo))], name="Eileen")
        assert "Photos added: 1." in client.get_notice(response)
        assert temporary_directory.stat().st_mtime == 0
