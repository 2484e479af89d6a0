"""Tests of the settings of `run`, and of the removal of passwords from source names."""

from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeface.common.errors import UsageError
from edgeface.runtime.live.settings import LiveSettings, read_settings, resolve_cameras


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ('galery = "g.db"', "galery: no such setting"),
        ('[[camera]]\nsource = "rtsp://a:Secret@cam/"\ntimout = 5', "camera.1.timout: no such setting"),
        ('[[cameras]]\nsource = "rtsp://a:Secret@cam/"', "cameras: no such setting"),
        ('[[camera]]\nname = "door"', "camera.1.source: Field required"),
        ("[[camera]]\nsource = rtsp://a:Secret@cam/", "line 2"),
        ('[[camera]]\nsource = "rtps://a:Secret@cam/"', "must start with one of rtsp://"),
        ('[[camera]]\nsource = "rtsp:/a:Secret@cam/"', "two slashes"),
        ('[[camera]]\nsource = "a:Secret@cam/live"', "two slashes"),
        ('[[camera]]\nsource = "rtsp://a:Secret/1@cam/"', "%2F"),
        ('[[camera]]\nsource = "udp://127.0.0.1"', "needs a port"),
        ('[[camera]]\nname = "a"\nsource = "rtsp://one"\n[[camera]]\nname = "a"\nsource = "rtsp://two"', "named a"),
        ("fpir = 1", "measuring"),
        ("metrics = true", "metrics"),
        ("".join(f'[[camera]]\nsource = "rtsp://cam/{n}"\n' for n in range(501)), "at most 500"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_settings_raise_error_without_password(tmp_path, text, expected_error):
    (tmp_path / "live.toml").write_text(text)
    with pytest.raises(UsageError, match=expected_error) as exc_info:
        resolve_cameras(read_settings(tmp_path / "live.toml", {}), [], False)
    assert "Secret" not in str(exc_info.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_settings_file_is_read_in_common_encodings_and_overridden_by_options(tmp_path, encoding):
    text = (
        'gallery = "g.db"\r\nfpir = 0.01\r\npack = "dlib"\r\n[[camera]]\r\nname = "Entrée"\r\nsource = "RTSP://cam/1 "'
    )
    (tmp_path / "live.toml").write_bytes(text.encode(encoding))
    settings = read_settings(tmp_path / "live.toml", {"fpir": 0.002, "gallery": None})
    assert (settings.gallery, settings.fpir, settings.pack) == (tmp_path / "g.db", 0.002, "dlib")
    assert [(camera.label, camera.source) for camera in settings.camera] == [("Entrée", "rtsp://cam/1")]


@given(st.text("ab1:/?#@[]%&=+ é", max_size=6), st.text("ab1:/?#@[]%&=+ é", max_size=6), st.booleans())
def test_password_fragments_are_absent_from_source_names_and_errors(prefix, suffix, is_escaped):
    password = quote(f"X{prefix}X{suffix}X", safe="") if is_escaped else f"X{prefix}X{suffix}X"
    for source in (f"rtsp://me:{password}@cam:554/live", f"srt://cam:1?passphrase={password}"):
        try:
            output_text = resolve_cameras(LiveSettings(), [source], False)[0][0].label
        except UsageError as error:
            assert not is_escaped
            output_text = str(error)
        assert "X" not in output_text


def test_passwords_and_tokens_in_url_path_are_removed_from_source_name():
    paths = ["Streaming/Channels/101", "user=admin_password=X_channel=1.sdp", "live/XXXXXXXXXXXXXXXX", "a?pwd=X"]
    cameras, _ = resolve_cameras(LiveSettings(), [f"rtsp://cam/{path}" for path in paths], False)
    assert [camera.label.removeprefix("rtsp://cam") for camera in cameras] == [f"/{paths[0]}", "", "/live", "/a"]
