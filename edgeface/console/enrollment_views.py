"""Views for enrolment by upload, with the same checks as `enroll`, and for choosing a face in a group photo."""

import secrets
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.responses import Response

from edgeface.common.errors import EdgefaceError, InputError, UsageError
from edgeface.common.staging import create_staging_path
from edgeface.console import labels
from edgeface.console.context import RequestContext
from edgeface.console.person_views import TERM_FIELDS, parse_form_terms, redirect_to_person
from edgeface.console.sessions import FaceChoice, Notice
from edgeface.gallery.people import find_person_by_id, list_people
from edgeface.gallery.stored_photos import encode_face_crop
from edgeface.inference.packs import Pack
from edgeface.media.file_discovery import is_video
from edgeface.storage.validation import Terms, validate_name

# The inference libraries are slow to load, so the functions that need them import them.
if TYPE_CHECKING:
    from edgeface.gallery.enrollment import Enrolment

MAX_UPLOAD_BYTES = 100 * 2**20  # The limit applies to the total size of an upload's photos.
MAX_PHOTOS_PER_UPLOAD = 20
FACE_CHOICE_TIMEOUT_SECONDS = 600  # A group photo stays in memory for at most this long.
_MAX_FILENAME_LENGTH = 60  # A longer file name is truncated to its last characters.


def enroll_uploads(context: RequestContext) -> Response:
    """Enrol the uploaded photos under the name in the form, and offer a choice of face in each ambiguous photo."""
    from edgeface.gallery.photo_faces import CHOOSE_FACE_HINT

    name = validate_name(context.get_field("name"))
    terms = parse_form_terms(*(context.get_field(field_name).strip() or None for field_name in TERM_FIELDS))
    uploads = [
        upload for upload in context.form.getlist("photos") if isinstance(upload, UploadFile) and upload.filename
    ]
    if not 0 < len(uploads) <= MAX_PHOTOS_PER_UPLOAD:
        raise UsageError(f"choose 1 to {MAX_PHOTOS_PER_UPLOAD} photos, not {len(uploads)}")
    context.session.face_choices.clear()
    with context.console.enrollment_lock, _create_upload_directory(context) as upload_directory:
        paths = [
            _save_upload(upload.filename or "", upload.file.read(), upload_directory / str(index))
            for index, upload in enumerate(uploads)
        ]
        choice_paths = [path for path in paths if context.get_field("choose_face") and not is_video(path)]
        result = _enroll_files(context, name, terms, [path for path in paths if path not in choice_paths])
        ambiguity_problems = [problem for problem in result.problems if problem.endswith(CHOOSE_FACE_HINT)]
        choice_paths += [path for path in paths for problem in ambiguity_problems if problem.startswith(f"{path}: ")]
        problems = [problem for problem in result.problems if problem not in ambiguity_problems]
        for path in choice_paths:
            try:
                _add_face_choice(context, name, terms, path)
            except InputError as error:
                problems.append(str(error))
        _bind_face_choices(context, name)
    return _report_result(context, name, terms, result, _format_problems(problems, name, paths))


def render_face_choice_page(context: RequestContext) -> Response:
    """Show the faces in the session's next group photo."""
    if not (choices := list(context.session.face_choices.items())):
        return context.redirect("/gallery")
    return context.render_page("choose_face.html", choice_id=choices[0][0], choice=choices[0][1])


def serve_face_choice_crop(context: RequestContext) -> Response:
    """Return one face of a group photo as a JPEG."""
    choice = _get_face_choice(context)
    return Response(choice.face_jpegs[_parse_face_number(context, choice) - 1], media_type="image/jpeg")


def enroll_selected_face(context: RequestContext) -> Response:
    """Enrol the face that was clicked, or discard the photo if the form has no face."""
    choice, choice_id = _get_face_choice(context), context.get_field("choice")
    if not context.get_field("face"):
        context.session.face_choices.pop(choice_id, None)
        return context.redirect("/gallery/choose-face", f"{choice.filename} was not enrolled.")
    face_number = _parse_face_number(context, choice)
    with context.console.enrollment_lock, _create_upload_directory(context) as upload_directory:
        name = _resolve_current_name(context, choice)
        path = _save_upload(choice.filename, choice.content, upload_directory)
        result = _enroll_files(context, name, choice.terms, [path], face_number)
        _bind_face_choices(context, name)
    if result.added or result.unchanged or result.held:
        context.session.face_choices.pop(choice_id, None)
    problems = _format_problems(result.problems, name, [path])
    return _report_result(context, name, choice.terms, result, problems)


def _enroll_files(
    context: RequestContext, name: str, terms: Terms, paths: Sequence[Path], face_number: int | None = None
) -> "Enrolment":
    """Enrol `paths` as `name`. An enrolled person keeps their terms, because the form does not display them."""
    from edgeface.gallery.enrollment import enroll_photos
    from edgeface.gallery.extraction import TemplateExtractor

    extractor, photos = TemplateExtractor(_load_enrollment_pack(context)), [(name, path) for path in paths]
    return enroll_photos(context.gallery, extractor, photos, terms, face_number=face_number, keep_existing_terms=True)


def _report_result(
    context: RequestContext, name: str, terms: Terms, result: "Enrolment", problems: Sequence[str]
) -> Response:
    """Queue notices for `result`, and redirect to the next choice of face, or else to the person's page."""
    if not (result.added or result.unchanged or result.held or context.session.face_choices):
        raise InputError("; ".join(problems))
    if result.added or result.unchanged:
        message = f"Photos added: {result.added}." + f" Already enrolled: {result.unchanged}." * bool(result.unchanged)
        context.add_notice(Notice(message))
        for person in list_people(context.gallery, name):
            if fields := ["expiry" if field == "expires" else field for field in terms.differing_from(person.terms)]:
                message = (
                    f"{name} was already enrolled, and keeps their {', '.join(fields)}. Change the terms on their page."
                )
                context.add_notice(Notice(message, "warning"))
    for problem in problems:
        context.add_notice(Notice(labels.format_sentence(problem), "error"))
    if context.session.face_choices:
        return context.redirect("/gallery/choose-face")
    return redirect_to_person(context, name)


def _format_problems(problems: Sequence[str], name: str, paths: Sequence[Path]) -> list[str]:
    """Return `problems` without the temporary `paths`, and without the command that accepts a held photo."""
    for path in paths:
        problems = [problem.replace(str(path), path.name) for problem in problems]
    return [problem.partition(f"; if it is {name}, run:")[0] for problem in problems]


def _add_face_choice(context: RequestContext, name: str, terms: Terms, path: Path) -> None:
    """Keep the photo at `path` and its face crops in the session, until a face is chosen or the timeout passes."""
    from edgeface.vision.cropper import FaceCropper
    from edgeface.vision.photo_subject import load_photo_faces

    photo = load_photo_faces(path, FaceCropper(_load_enrollment_pack(context)).finder)
    face_jpegs = [encode_face_crop(photo.image, face) for face in photo.faces]
    choices, choice_id = context.session.face_choices, secrets.token_hex(8)
    choices[choice_id] = FaceChoice(name, terms, path.name, path.read_bytes(), face_jpegs)
    timer = threading.Timer(FACE_CHOICE_TIMEOUT_SECONDS, choices.pop, [choice_id, None])
    timer.daemon = True
    timer.start()


def _bind_face_choices(context: RequestContext, name: str) -> None:
    """Record the uid of the person `name`, if enrolled, in the session's choices, which are all from one upload."""
    for person in list_people(context.gallery, name):
        for choice in list(context.session.face_choices.values()):
            choice.person_id = person.id


def _resolve_current_name(context: RequestContext, choice: FaceChoice) -> str:
    """Return the current name of the person in `choice`. If they were erased, clear the choices and raise HTTP 404."""
    if not choice.person_id:
        return choice.name
    if not (person := find_person_by_id(context.gallery, choice.person_id)):
        context.session.face_choices.clear()
        raise HTTPException(404, "this person was erased after the photo was uploaded, so it was not enrolled")
    return person.name


def _get_face_choice(context: RequestContext) -> FaceChoice:
    """Return the group photo in the request's `choice` field. Raise HTTP 404 if the session no longer has it."""
    if not (choice := context.session.face_choices.get(context.get_field("choice"))):
        raise HTTPException(
            404, "this photo is no longer waiting for a choice of face; if it was not enrolled, upload it again"
        )
    return choice


def _parse_face_number(context: RequestContext, choice: FaceChoice) -> int:
    """Return the request's `face` field. Raise HTTP 404 unless it is the number of a face in `choice`."""
    if (text := context.get_field("face")) not in map(str, range(1, len(choice.face_jpegs) + 1)):
        raise HTTPException(404, "there is no such face in this photo")
    return int(text)


def _load_enrollment_pack(context: RequestContext) -> Pack:
    """Load the pack to enrol with. An error is re-raised with its cause but without its command-line advice."""
    from edgeface.inference.devices import use_device

    console = context.console
    try:
        return use_device(context.gallery.resolve_pack(console.pack, console.models_directory), console.device)
    except EdgefaceError as error:
        cause = str(error).partition("; ")[0]
        raise EdgefaceError(f"nothing was enrolled, because the gallery's pack cannot be used: {cause}") from error


def _create_upload_directory(context: RequestContext) -> AbstractContextManager[Path]:
    """Return a temporary path beside the gallery, because the system's temporary directory may not be encrypted."""
    return create_staging_path(context.gallery.path.resolve().with_name(".upload"), "photos")


def _save_upload(filename: str, content: bytes, directory: Path) -> Path:
    """Create `directory`, write `content` into it under the sanitised `filename`, and return the file's path."""
    filename = "".join(filter(str.isprintable, PureWindowsPath(filename).name))
    filename = filename[-_MAX_FILENAME_LENGTH:].lstrip(".")
    try:
        directory.mkdir(parents=True)
        (path := directory / (filename or "photo")).write_bytes(content)
    except OSError as error:
        raise EdgefaceError(labels.format_upload_error(error)) from error
    return path
