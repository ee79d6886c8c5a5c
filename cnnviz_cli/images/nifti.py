"""Reading a NIfTI scan, and writing a map on its grid. nibabel is the extra `volumes`."""

import gzip
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from cnnviz_cli.images.array_files import require_numbers, unreadable
from cnnviz_cli.images.stacks import Volume
from cnnviz_cli.support.arrays import Floats
from cnnviz_cli.support.errors import ImageError
from cnnviz_cli.support.extras import require_extra

# All that is copied from a source's header. Its texts and extensions may name a patient.
GRID_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
SCANNER = 1  # NIfTI's code for the scanner's own coordinates


def read_nifti(path: Path) -> Volume:
    """Reads a scan in the order that nibabel gives. Any fourth axis holds its channels."""
    require_extra("volumes", "nibabel")
    import nibabel

    with unreadable("NIfTI file, which may be cut short"):
        return from_nibabel(nibabel.load(path, mmap=False))


def from_nibabel(image: Any) -> Volume:
    import nibabel

    if "sform_code" not in image.header:  # another of nibabel's formats
        image = cast(Any, nibabel.Nifti1Image).from_image(image)
    header, dtype = image.header, image.get_data_dtype()
    require_numbers(image.shape, dtype[0] if dtype.names else dtype)
    values = np.asarray(image.dataobj)
    if dtype.names:  # RGB
        values = structured_to_unstructured(values)[..., :3]
    if values.ndim < 3 or sum(side > 1 for side in values.shape[3:]) > 1:
        raise ImageError(f"its shape is {values.shape}, which is no volume.")
    spacing = np.linalg.norm(image.affine[:3, :3], axis=0)
    is_sound = np.isfinite(image.affine).all() and np.linalg.det(image.affine) != 0
    # With neither code nibabel makes up an affine, whose left and right mean nothing.
    is_oriented = is_sound and (header["sform_code"] or header["qform_code"])
    return Volume(
        values.reshape(*values.shape[:3], -1),
        tuple(spacing.tolist()) if is_sound else (1, 1, 1),
        image.affine if is_oriented else None,
        {name: np.array(header[name]) for name in GRID_FIELDS},
    )


def require_same_order(mask: Path, scan: Path) -> None:
    """Refuses a mask whose axes run otherwise than its scan's. An identity affine says nothing."""
    import nibabel

    with unreadable("NIfTI file"):
        affines = [cast(Any, nibabel.load(path)).affine for path in (mask, scan)]
    own, wanted = (Volume(np.empty(0), affine=affine).orientation for affine in affines)
    if own != wanted and not np.allclose(affines[0], np.eye(4)):
        raise ImageError(f"it is stored as {own}, and its scan as {wanted}. Store both alike.")


def nifti_bytes(heat: Floats, volume: Volume) -> bytes:
    """Encodes a map with a value for each voxel as a `.nii.gz` file that lies on the volume."""
    import nibabel

    image: Any = nibabel.Nifti1Image(heat.astype(np.float32, copy=False), None)  # type: ignore[no-untyped-call]
    header = image.header
    header.set_zooms(volume.spacing)
    if volume.nifti_fields:
        for name, value in volume.nifti_fields.items():
            header[name] = value
    elif volume.affine is not None:
        header.set_xyzt_units("mm")
        header.set_sform(volume.affine, SCANNER)  # a qform could not hold a tilted gantry
    header["cal_max"] = 1
    return gzip.compress(image.to_bytes(), 1, mtime=0)
