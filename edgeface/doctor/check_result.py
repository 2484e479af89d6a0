"""The result of one diagnostic check, and its redaction."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from edgeface.common.errors import EdgefaceError, describe_error
from edgeface.inference.gpu import DeviceError, NotInstalledError

CheckState: TypeAlias = Literal["ok", "absent", "failed"]  # "absent" means that an optional component is missing.


@dataclass(frozen=True)
class CheckResult:
    """One line of the report: the checked component, its state, and the suggested remedy."""

    subject: str
    state: CheckState
    detail: str
    remedy: str = ""


def run_check(subject: str, check: Callable[[], str], remedy: str = "", is_required: bool = True) -> CheckResult:
    """Call `check`, and convert its return value or any exception to a result.

    No exception propagates, because the report matters most on a broken installation.
    """
    try:
        return CheckResult(subject, "ok", check())
    except DeviceError as error:
        state: CheckState = "absent" if isinstance(error, NotInstalledError) and not is_required else "failed"
        return CheckResult(subject, state, error.cause, error.remedy or remedy)
    except EdgefaceError as error:
        return CheckResult(subject, "failed", str(error), remedy)
    except Exception as error:
        return CheckResult(subject, "failed", f"{type(error).__name__}: {describe_error(error)}", remedy)


def redact_paths(result: CheckResult, gallery_path: Path | None) -> CheckResult:
    """Return `result` with home directories and `gallery_path` masked, because they can name a user or a case."""

    def redact_text(text: str) -> str:
        for path in (gallery_path.resolve(), gallery_path.absolute(), gallery_path) if gallery_path else ():
            text = re.sub(rf"(?<![\w/.]){re.escape(str(path))}(?!\w)", "GALLERY", text)
        if len(Path.home().parts) > 1:
            text = re.sub(rf"(?<![\w.]){re.escape(str(Path.home()))}(?![\w.-])", "~", text)
        return re.sub(r"(/home|/media|/Users)/[^/\s:]+", r"\1/USER", text)

    return replace(result, detail=redact_text(result.detail), remedy=redact_text(result.remedy))
