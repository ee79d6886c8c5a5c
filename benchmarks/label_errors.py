"""How many flipped labels are found, and how many of the labels named are flipped ones.

    python benchmarks/label_errors.py SAVED.npz --folders DIR --model MODEL [--preprocess NAME]
    python benchmarks/label_errors.py SAVED.npz --cleanlab

The first form runs the model on class folders, and saves its answers. The second gives the same
answers and flips to cleanlab, and needs only that, so it can run in an environment of its own.
"""

import argparse
from pathlib import Path

import numpy as np

TRIALS, FLIPPED = 10, 0.05


def save(options):
    import cnnviz_cli

    session = cnnviz_cli.load(options.model, preprocess=options.preprocess).session
    model = session.model
    layers = [model.description.layer(name) for name in model.head.default_layers]
    folders = sorted(path for path in options.folders.iterdir() if path.is_dir())
    features, logits, labels = [], [], []
    for label, folder in enumerate(folders):
        for path in sorted(folder.iterdir()):
            done = session.probe.forward(session.read(path).pixels, layers)
            features.append(np.concatenate([maps.mean((0, 1)) for maps in done.maps]))
            logits.append(done.logits)
            labels.append(label)
    classes = options.classes or list(range(len(folders)))
    chances = model.head.probabilities(np.array(logits))[:, classes] + 1e-12
    chances /= chances.sum(1, keepdims=True)
    logits = np.array(logits)[:, classes]
    np.savez(options.saved, features=features, logits=logits, chances=chances, labels=labels)


def by_cnnviz(saved, labels):
    from cnnviz_cli.audit.checks.labels import nearest_neighbours, suspect_labels

    near = nearest_neighbours(saved["features"], saved["logits"], len(labels))
    return [suspect.row for suspect in suspect_labels(saved["logits"], labels, near, len(labels))]


def by_cleanlab(saved, labels):
    from cleanlab.filter import find_label_issues

    return np.flatnonzero(find_label_issues(labels, saved["chances"], n_jobs=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path)
    parser.add_argument("--folders", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--preprocess")
    parser.add_argument("--classes", type=int, nargs="+", help="the model's class for each folder")
    parser.add_argument("--cleanlab", action="store_true")
    options = parser.parse_args()
    if options.folders:
        save(options)
    saved, finder = dict(np.load(options.saved)), by_cleanlab if options.cleanlab else by_cnnviz
    truth, (count, classes) = saved["labels"], saved["logits"].shape
    flips, right, named = round(FLIPPED * count), 0, 0
    for seed in range(TRIALS):
        rng, labels = np.random.default_rng(100 + seed), truth.copy()
        rows = rng.permutation(count)[:flips]
        labels[rows] = (truth[rows] + rng.integers(1, classes, flips)) % classes
        suspects = finder(saved, labels)
        right, named = right + np.isin(suspects, rows).sum(), named + len(suspects)
    print(f"The model is {np.mean(saved['logits'].argmax(1) == truth):.1%} right on {count:,}.")
    print(f"Recall {right / (flips * TRIALS):.0%}, precision {right / max(named, 1):.0%}.")
    print(f"With no flips, {len(finder(saved, truth)):,} are named.")


if __name__ == "__main__":
    main()
