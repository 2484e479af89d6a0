"""Fixtures and helpers for all tests: two portraits, clips of them, and a gallery with one of them enrolled."""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import edgeface
from edgeface.demo import load_portraits, write_clip
from edgeface.media.images import encode_jpeg

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"
HOPPER, COLLINS = load_portraits()
EDGEFACE_COMMAND = [sys.executable, "-m", "edgeface"]
# The pack of the `gallery` fixture. `sface` is several times faster, but only `dlib` works without ../shared.
GALLERY_PACK = "sface" if (SHARED_DIRECTORY / "models").is_dir() else "dlib"


def pytest_report_header():
    return f"gallery fixture: {GALLERY_PACK} pack (sface if {SHARED_DIRECTORY / 'models'} exists, otherwise dlib)"


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """Isolate the tests from the model hub, and from the developer's models directory and event endpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
        patch.setenv("COLUMNS", "200")
        patch.setenv("OMP_NUM_THREADS", "1")  # The tests already use every core, and PyTorch's threads would spin.
        patch.delenv("EDGEFACE_MODELS", raising=False)
        # Without a bytecode cache, each child process would compile every library again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of shared models and data sets."""
    if not (SHARED_DIRECTORY / "models").is_dir():
        skip_or_fail("the models and data in ../shared")
    return SHARED_DIRECTORY


def skip_or_fail(requirement):
    """Skip the current test because `requirement` is missing, or fail it in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")


def require_program(name):
    """Skip the current test, or fail it in CI, unless the executable `name` is on the PATH."""
    if not shutil.which(name):
        skip_or_fail(f"{name} on the PATH")


def run_cli(*arguments, **options):
    """Run edgeface in a subprocess and return the `CompletedProcess`, with its output captured as text."""
    return subprocess.run(
        [*EDGEFACE_COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options
    )


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def get_final_events(result):
    return [event for event in result.events if event.final]


def save_jpeg(path, image):
    """Write `image` to `path`, creating its parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_jpeg(image))
    return path


def compose_frame(*placements, size=(640, 320)):
    """Return a grey frame of `size` (width, height), with each (image, left, top) of `placements` pasted in order."""
    frame = np.full((size[1], size[0], 3), 120, np.uint8)
    for image, left, top in placements:
        frame[top : top + image.shape[0], left : left + image.shape[1]] = image
    return frame


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A directory with one clip of both people, and one of the stranger (Collins) alone."""
    directory = tmp_path_factory.mktemp("clips")
    write_clip(
        directory / "both.mp4",
        [compose_frame((HOPPER, 40 + offset, 50), (COLLINS, 380 - offset, 50)) for offset in range(30)],
    )
    write_clip(directory / "stranger.mp4", [compose_frame((COLLINS, 200 + offset, 50)) for offset in range(20)])
    return directory


def enroll_hopper(directory, **options):
    """Enrol Hopper's portrait in a gallery in `directory`, and return the gallery's path."""
    assert edgeface.enroll(save_jpeg(directory / "hopper.jpg", HOPPER), directory / "g.db", **options).added == 1
    return directory / "g.db"


@pytest.fixture(scope="session")
def _gallery_cache(tmp_path_factory):
    """A memoised function from a pack's name to the bytes of a gallery with only Hopper enrolled."""
    return cache(lambda pack: enroll_hopper(tmp_path_factory.mktemp("gallery"), pack=pack).read_bytes())


@pytest.fixture
def gallery_factory(request, tmp_path, monkeypatch, _gallery_cache):
    """A function that creates a gallery for a given pack, with only Hopper enrolled, and returns its path."""

    def create_gallery(pack):
        request.node.add_report_section("setup", "gallery pack", pack)
        if pack != "dlib":
            monkeypatch.setenv("EDGEFACE_MODELS", str(request.getfixturevalue("shared_directory") / "models"))
        (tmp_path / "gallery.db").touch(0o600)
        (tmp_path / "gallery.db").write_bytes(_gallery_cache(pack))
        return tmp_path / "gallery.db"

    return create_gallery


@pytest.fixture
def gallery(gallery_factory):
    """A gallery for GALLERY_PACK, which is named in pytest's header and in the report of each failure."""
    return gallery_factory(GALLERY_PACK)


@pytest.fixture
def dlib_gallery(gallery_factory):
    return gallery_factory("dlib")


@pytest.fixture(params=["dlib", "sface"])
def any_gallery(request, gallery_factory):
    """A gallery that parametrises the test over the `dlib` and `sface` packs."""
    return gallery_factory(request.param)
