"""An audit that leaves no file until it is saved."""

import os
import tempfile
from pathlib import Path
from typing import Any

from cnnviz_cli.api.results import Audit
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.workflows.audit.run import Request, audited
from cnnviz_cli.workflows.session import Session, find_inputs


def audit(session: Session, images: Any, request: Request) -> Audit:
    try:
        given = [images] if isinstance(images, str | os.PathLike) else images
        paths = [str(os.fspath(one)) for one in given]
    except TypeError as error:
        raise ImageError("An audit takes folders or files, not pictures in memory.") from error
    if not paths:
        raise ImageError("An audit needs pictures, and the list is empty.")
    with tempfile.TemporaryDirectory() as scratch:
        done = audited(session, find_inputs(paths), request, Path(scratch))
        if done.record is None:
            raise ImageError(f"No picture could be audited. {done.problems[0]['error']}")
        (_, page), *_ = done.files(Path(scratch), None)
    accuracy, findings = done.record["accuracy"], tuple(done.record["findings"])
    return Audit([done.record, *done.problems], accuracy, findings, page.decode(), done.files)
