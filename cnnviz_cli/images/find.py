"""Finding the pictures in the files and folders that the user names."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Literal

from cnnviz_cli.support.errors import brief
from cnnviz_cli.support.files import digest_of, file_digest
from cnnviz_cli.support.text import counted

EXTENSIONS = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|avif|hei[cf]|hif|p[bgpn]m|jp[2fx]|j2[ck]|dcm|dicom)"
)
# Not worth opening: the annotations that data sets keep beside each picture, and cameras' raw
# files, which start like a TIFF but would give only their thumbnail.
NEVER_PICTURES = re.compile(r"\.(txt|json|xml|csv|arw|cr2|dng|nef|nrw|pef|sr2|srw|3fr|erf|iiq)")
SIGNATURES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0{4}|GIF8[79]a|II[*+]\0|MM\0[*+]"
    rb"|....ftyp(avi[fs]|hei[cx]|mif1)|P[1-6]\s+(#|\d+\s+\d)|\0\0\0\x0cjP  |\xff\x4f\xff\x51"
    rb"|.{128}DICM",
    re.DOTALL,
)
NIFTI = re.compile(r"(?i)\.nii(\.gz)?$")
VIDEO = re.compile(r"(?i)\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv|ogv|3gp|m2?ts|ts)$")
NO_PHOTOS = re.compile(rf"(?i)\.npy$|{NIFTI.pattern[4:]}|{VIDEO.pattern[4:]}")
MOST_KINDS_NAMED = 5

Takes = Literal["photos", "bands", "stacks"]  # what a model is fed
Ignore = Callable[[Path], bool]


@dataclass(frozen=True)
class Search:
    """A folder that was searched, and the files in it that are no pictures."""

    folder: str  # as typed
    notice: str | None  # tells the user which files were skipped
    others: tuple["InputFile", ...] = field(default=(), compare=False)  # those files


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that was given or found, or that a row of a table names."""

    given: str  # the path as typed, or as found under a folder that was typed
    relative: str  # the part under that folder; for a file that was typed, its name
    error: str | None = None
    # Set only on a folder's first picture, so that just one shard reports on the folder.
    search: Search | None = None
    file: str | None = None  # where a picture that came from memory is kept; `given` is its name
    row: int | None = None  # tells apart the rows that name the same missing file

    @property
    def path(self) -> Path:
        return Path(self.file or self.given)

    @property
    def root(self) -> str:
        """The folder that was searched, as typed. For a file that was typed, its own folder."""
        return self.given.removesuffix(self.relative)

    @property
    def public_name(self) -> str:
        """A name that is safe to publish: never an absolute path, or one with `..`."""
        path = PurePath(self.given)
        return self.relative if path.anchor or ".." in path.parts else path.as_posix()


def find_images(
    arguments: Iterable[str], ignore: Ignore = lambda path: False, takes: Takes = "photos"
) -> list[InputFile]:
    """Files are taken as they are; folders are searched, leaving out what `ignore` accepts."""
    found: list[InputFile] = []
    for argument in arguments:
        if os.path.isdir(argument):  # Path("") is the current folder
            found += _search(argument, ignore, takes)
        else:
            found.append(InputFile(argument, PurePath(argument).name))
    return found


def name_parts(path: Path) -> tuple[str, str]:
    """A file's stem and its suffix, of which `.nii.gz` is one."""
    suffix = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
    return path.name.removesuffix(suffix), suffix


def files_of(path: Path) -> list[Path]:
    """The files of one sample: a file itself, or the slices or frames in a folder."""
    if not path.is_dir():
        return [path]
    return sorted(x for x in path.iterdir() if x.is_file() and not x.name.startswith("."))


def sample_digest(path: Path) -> str:
    """The digest of a file, or of the files in a folder of slices or frames."""
    if not path.is_dir():
        return file_digest(path)
    return digest_of([(file.name, file_digest(file)) for file in files_of(path)])


def distinct(images: Iterable[InputFile]) -> list[InputFile]:
    """Drop repeated paths where arguments overlap, keeping the entry of the outermost folder."""
    by_path: dict[str, InputFile] = {}
    for image in images:
        path = os.path.abspath(image.given)
        pair = by_path.get(path, image), image
        by_path[path] = max(pair, key=lambda found: (len(found.relative), bool(found.search)))
    return list(by_path.values())


def files_under(folder: str, ignore: Ignore = lambda path: False) -> Iterator[InputFile]:
    """Yields the files under a folder in sorted order, but for the hidden ones."""
    return _walk(folder, "", set(), ignore)


def _search(folder: str, ignore: Ignore, takes: Takes) -> list[InputFile]:
    files = list(files_under(folder, ignore))
    pictures = [file for file in files if file.error or is_picture(file.path)]
    used = set(pictures)
    # Videos and arrays that lie among photos are not what a model of photos was meant for.
    if takes != "photos" or all(file.error for file in pictures):
        used.update(file for file in files if NO_PHOTOS.search(file.given))
        pictures = [file for file in files if file in used]
    if takes == "stacks":
        pictures, used = _stacks(folder, pictures)
    others = [file for file in files if file not in used]
    counts = Counter(file.path.suffix.lower() or "without an extension" for file in others)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common(MOST_KINDS_NAMED))
    notice = (
        f"Passed over {counted(len(others), 'file')} in {folder} "
        f"that cnnviz cannot read as pictures: {kinds}."
    )
    nothing = "no image found in this folder (such as JPEG, PNG, WebP, TIFF or HEIC)."
    first, *rest = pictures or [InputFile(folder, PurePath(folder).name, nothing)]
    return [replace(first, search=Search(folder, notice if others else None, tuple(others))), *rest]


def _stacks(folder: str, files: list[InputFile]) -> tuple[list[InputFile], set[InputFile]]:
    """Returns the volumes and clips, and the files that they are made of.

    A folder of nothing but single pictures is one stack. Beside a stack, they are its previews.
    """
    by_folder: dict[str, list[InputFile]] = {}
    for file in files:
        by_folder.setdefault(file.relative.rpartition("/")[0], []).append(file)
    stacks, used = [], set()
    for relative, members in by_folder.items():
        whole = [file for file in members if file.error or is_stack(file.path)]
        used.update(whole or members)
        path = os.path.join(folder, relative) if relative else folder.rstrip("/") or "/"
        stacks += whole or [InputFile(path, relative or Path(folder).absolute().name)]
    return stacks, used


def is_stack(path: Path) -> bool:
    """Whether a file holds a volume, a clip or an array, and not one picture."""
    from cnnviz_cli.images import array_files, dicom, series

    suffix = path.suffix.lower()
    if NO_PHOTOS.search(path.name) or suffix == ".gif":
        return True
    if suffix in (".tif", ".tiff"):
        return array_files.tiff_depth(path) > 1
    is_dicom = not EXTENSIONS.fullmatch(suffix) or suffix in dicom.SUFFIXES
    return is_dicom and series.frame_count(path) > 1


def is_picture(path: Path) -> bool:
    suffix = path.suffix.lower()
    if EXTENSIONS.fullmatch(suffix):
        return True
    if path.name == "DICOMDIR":  # a disc's index
        return False
    if NEVER_PICTURES.fullmatch(suffix) or not os.path.isfile(path):  # a pipe would never end
        return False
    try:
        with path.open("rb") as file:
            return bool(SIGNATURES.match(file.read(132)))
    except OSError:
        return False


def _walk(folder: str, prefix: str, above: set[Path], ignore: Ignore) -> Iterator[InputFile]:
    real = Path(folder).resolve()
    # Following a link to a parent folder would loop, and add pictures that were not asked for.
    if any(ancestor.is_relative_to(real) for ancestor in above):
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        yield InputFile(folder, prefix, f"cannot list this folder: {brief(error)}.")
        return
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith(".") or ignore(Path(path)):
            continue
        if os.path.isdir(path):  # never raises, whatever a link points to
            yield from _walk(path, f"{prefix}{name}/", above | {real}, ignore)
        elif os.path.islink(path) and not os.path.lexists(os.path.realpath(path)):
            # A dangling link may point at pictures on a disk that is not mounted, so report it.
            yield InputFile(path, prefix + name, "it is a link to nothing. Mend it or remove it.")
        else:
            yield InputFile(path, prefix + name)


def with_names(value: Any, name: Callable[[InputFile], str] = lambda image: image.given) -> Any:
    """Returns a copy of a record in which every picture is replaced by its name."""
    if isinstance(value, Mapping):
        return {key: with_names(inner, name) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_names(inner, name) for inner in value]
    return name(value) if isinstance(value, InputFile) else value
