"""Each command on a tenth of a data set and on all of it, from the command line and from Python.

    python benchmarks/scale.py FOLDER MODEL [--preprocess unit] [--only NAME]

FOLDER holds class folders or, for a detector, `images` and YOLO's `labels`. Each figure is a whole
process, and the jobs are compiled beforehand.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from timing import CNNVIZ, SUFFIXES, hardware, run

ONE_IN = 60  # of the pictures, for the commands that draw much for each


def subset(folder, every, target):
    """Copies every Nth picture with its label, and returns the folder to give to cnnviz."""
    pictures = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    for picture in (path.relative_to(folder) for path in pictures[::every]):
        label = Path("labels", *picture.parts[1:]).with_suffix(".txt")
        for name in filter(lambda name: (folder / name).exists(), (picture, label)):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, target / name)
    return target


def jobs(many, few, out, is_detector):
    """Yields each job's name, command, pictures and options."""
    maps, gate = out / "maps", "min_map" if is_detector else "min_accuracy"
    mapped = few if is_detector else many
    yield "`predict`", "predict", many, {}
    yield "`gradcam`", "gradcam", mapped, {"out": maps}
    yield "`gradcam --skip-existing`", "gradcam", mapped, {"out": maps, "skip_existing": True}
    yield "`report`", "report", maps, {}
    yield "`check --baseline`", "check", mapped, {"out": out, "baseline": maps}
    yield "`gradcam --score`", "gradcam", few, {"out": out, "score": True}
    yield "`activations`", "activations", few, {"out": out}
    yield "`figure`", "figure", few, {"out": out / "figure.pdf"}
    if not is_detector:
        yield "`filters --examples`", "filters", None, {"out": out, "filters": 0, "examples": many}
    gates = {gate: 0.01, "allow_absent_classes": True}
    yield f"`check --{gate.replace('_', '-')}`", "check", many, {"out": out, **gates}
    yield "`audit`", "audit", many, {"out": out}


def from_shell(command, pictures, options):
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]
    return run(*CNNVIZ, command, *filter(None, [pictures]), *flags)


def from_python(command, pictures, model, options):
    given = {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items()
    }
    owner = "cnnviz" if command == "report" else f"cnnviz.load(**{model!r})"
    first = f"{str(pictures)!r}, " if pictures else ""
    return run(sys.executable, "-c", f"import cnnviz; {owner}.{command}({first}**{given!r})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model")
    parser.add_argument("--preprocess")
    parser.add_argument("--labels")
    parser.add_argument("--only", default="", help="just the jobs with this in their name")
    given = parser.parse_args()
    model = {key: vars(given)[key] for key in ("model", "preprocess", "labels") if vars(given)[key]}
    is_detector = (given.folder / "labels").is_dir()
    print(f"{hardware()}\n\n| Job | Pictures | A tenth, s | All, s | MB | All from Python, s |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:

        def listed(name, every):
            many = subset(given.folder, every, Path(scratch, name, "many"))
            few = subset(given.folder, every * ONE_IN, Path(scratch, name, "few"))
            return jobs(many, few, Path(scratch, name, "out"), is_detector)

        for small, large, again in zip(
            listed("tenth", 10), listed("all", 1), listed("python", 1), strict=True
        ):
            name, command, pictures, options = large
            if given.only not in name:
                continue
            own = {} if command == "report" else model
            *_, tenth, whole = (
                from_shell(command, job[2], own | job[3]) for job in (small, small, large)
            )
            inside = from_python(command, again[2], model, again[3])
            count = sum(
                path.suffix.lower() in SUFFIXES
                for path in (pictures or options["examples"]).rglob("*")
            )
            print(
                f"| {name} | {count:,} | {tenth.seconds:.1f} | {whole.seconds:.1f} "
                f"| {whole.megabytes:,.0f} | {inside.seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
