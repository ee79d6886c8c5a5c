"""How often each method's peak lies in a lesion that was planted in a real scan.

    python benchmarks/volumes.py FOLDER_OF_NIFTI_SCANS OUT

It trains small PyTorch models on 200 of the scans, with a ball in half of them. It then plants one
in each of the other scans, and saves those as they are, flipped, and with oblong voxels. A peak
counts if it is a voxel of the ball in the saved file.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch import nn

import cnnviz

SIZE, RADIUS, STEPS = (32, 48, 32), 4, 400
METHODS = ("gradcam", "hirescam", "smoothgrad")
LESIONS = {"bright": 0.6, "dark": -1}
CASES = (("pooled", "bright"), ("flatten", "bright"), ("pooled", "dark"))


def network(head):
    stages = [
        layer
        for given, made in ((1, 8), (8, 16), (16, 24))
        for layer in (
            nn.Conv3d(given, made, 3, padding=1),
            nn.BatchNorm3d(made),
            nn.ReLU(),
            nn.MaxPool3d(2),
        )
    ]
    if head == "pooled":
        return nn.Sequential(*stages, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(24, 2))
    return nn.Sequential(*stages, nn.Flatten(), nn.Dropout(0.3), nn.Linear(24 * 4 * 6 * 4, 2))


def planted(scan, rng, lesion):
    """The scan with a lesion, and the lesion's mask."""
    centre = rng.uniform(RADIUS + 1, np.array(scan.shape) - RADIUS - 1)
    offsets = np.indices(scan.shape) - centre[:, None, None, None]
    mask = np.square(offsets).sum(axis=0) <= RADIUS**2
    return (scan + LESIONS[lesion] * mask).clip(0, 1).astype(np.float32), mask


def trained(head, lesion, scans):
    torch.manual_seed(0)
    model, rng = network(head).to(memory_format=torch.channels_last_3d), np.random.default_rng(0)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        batch = []
        for number, at in enumerate(rng.integers(len(scans), size=8)):
            scan = planted(scans[at], rng, lesion)[0] if number % 2 else scans[at]
            flipped = np.flip(scan, tuple(np.flatnonzero(rng.random(3) < 0.5))).copy()
            batch.append(
                nn.functional.interpolate(torch.tensor(flipped)[None, None], SIZE, mode="trilinear")
            )
        loss = nn.functional.cross_entropy(model(torch.cat(batch)), torch.arange(8) % 2)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model.eval()


FORMS = {
    "as stored": (np.s_[:, :, :], (1, 1, 1)),
    "flipped": (np.s_[::-1, :, ::-1], (-1, 1, -1)),
    "oblong": (np.s_[:, ::2, :], (1, 2, 1)),
}


def saved(scans, lesion, out):
    """Writes each scan with and without a lesion, and returns the masks by form and file."""
    rng, masks = np.random.default_rng(1), {form: {} for form in FORMS}
    for number, scan in enumerate(scans):
        sick, mask = planted(scan, rng, lesion)
        for form, (part, steps) in FORMS.items():
            for label, values in (("healthy", scan), ("lesion", sick)):
                path = out / form / label / f"{number}.nii.gz"
                path.parent.mkdir(parents=True, exist_ok=True)
                nibabel.save(nibabel.Nifti1Image(values[part], np.diag([*steps, 1])), path)
            masks[form][path] = mask[part]
    return masks


def main(folder, out):
    scans = [nibabel.load(path).get_fdata() for path in sorted(folder.glob("[!.]*.nii.gz"))]
    scans = [(0.6 * scan / np.percentile(scan, 99)).clip(0, 1).astype(np.float32) for scan in scans]
    for head, lesion in CASES:
        masks = saved(scans[200:], lesion, out / lesion)
        if not (weights := out / f"{head}-{lesion}.pth").exists():
            torch.save(trained(head, lesion, scans[:200]).state_dict(), weights)
        model = network(head)
        model.load_state_dict(torch.load(weights))
        options = {"preprocess": "unit", "output": "logits", "labels": ["healthy", "lesion"]}
        lens = cnnviz.load(model, input_size=SIZE, **options)
        accuracy = lens.audit(out / lesion / "as stored", mistakes=0).accuracy
        print(f"{head} head, {lesion} lesion: accuracy {accuracy:.0%}")
        for method in METHODS:
            hits = []
            for own in masks.values():
                maps = lens.gradcam(list(own), "lesion", method=method)
                found = zip(maps, own.values(), strict=True)
                hits.append(np.mean([bool(x.peak and mask[x.peak]) for x, mask in found]))
            shares = ", ".join(f"{form} {hit:.0%}" for form, hit in zip(FORMS, hits, strict=True))
            print(f"  {method}: {shares}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
