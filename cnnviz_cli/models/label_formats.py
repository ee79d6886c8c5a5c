"""The layouts of a labels file: lines, JSON and YAML. Each fault is a ValueError."""

import json
import re
from collections import Counter
from typing import Any

from cnnviz_cli.models.label_tables import Names, in_order, is_index, table_labels

LIST_KEYS = ("names", "id2label", "class_names", "class_indices", "classes", "labels")
# A label may itself start with a bracket, as "[other]" does.
BRACKETED = re.compile(r"""[\[{]\s*(["'{]|\d+\s*:)|\[[^\[\]]*,[^\[\]]*\]$|\[[\d\s]*\]$""")
NUMPY_ARRAY = re.compile(r"\['[^']+'(\s+'[^']+')+\]")
YAML_KEY = re.compile(rf"^(---$|({'|'.join(LIST_KEYS)}|nc):(\s|$))", re.MULTILINE)
YAML_LINES = (r"- .*", r"""["']?[0-9]+["']?: .*""", r".*: +[0-9]+(\s+#.*)?")
NUMBERED_LINES = (
    r"(?P<index>[0-9]{1,9})(\s*[:=]\s*|[.)]\s+|\s+-\s+|\s+)(?P<name>.+)",
    r"(?P<name>.*[^\s:=])[\s:=]+(?P<index>[0-9]{1,9})",
)


def parse_labels(text: str, suffix: str = ".txt") -> Names:
    """The layout is told by the file's suffix or, where that says nothing, by its content."""
    if "\0" in text:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8")
    every_line = re.split(r"\r\n|\r|\n", text)
    lines = [line.strip() for line in every_line if line.strip()]
    if not lines:
        raise ValueError("it is empty")
    if NUMPY_ARRAY.fullmatch(text.strip()):  # such as LabelEncoder's classes_
        return tuple(re.findall("'([^']+)'", text))
    is_table = suffix in (".csv", ".tsv")
    try:
        if suffix == ".json" or BRACKETED.match(text.strip()):
            return _from_data(_load_json(text, or_yaml=suffix != ".json"))
        if suffix in (".yaml", ".yml") or (not is_table and _looks_like_yaml(lines)):
            return _from_data(_load_yaml(text))
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    return table_labels(every_line, is_table) or _numbered(lines) or tuple(lines)


def _looks_like_yaml(lines: list[str]) -> bool:
    entries = [line for line in lines if not line.startswith("#")] or lines
    return bool(YAML_KEY.search("\n".join(lines))) or any(
        all(re.fullmatch(form, line) for line in entries) for form in YAML_LINES
    )


def _load_json(text: str, or_yaml: bool) -> object:
    try:
        return json.loads(text, object_pairs_hook=_mapping)
    except json.JSONDecodeError as error:
        if or_yaml:  # which also reads a list or dict as Python prints it
            return _load_yaml(text)
        raise ValueError(f"it is not valid JSON ({error})") from error


def _load_yaml(text: str) -> object:
    import yaml

    class Loader(yaml.BaseLoader):  # all stays text, so `no` and `007` are labels like any other
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
            super().construct_mapping(node, deep)  # refuses keys that are not text
            return _mapping(self.construct_pairs(node, deep))

    try:
        return yaml.load(re.sub(r"(?m)[ \t]+$", "", text), Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML ({' '.join(str(error).split())})") from error


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Both libraries would keep the last of two equal keys."""
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has '{twice[0]}' twice. Keep one")
    return dict(pairs)


def _from_data(data: object) -> Names:
    if isinstance(data, dict):
        data = next(
            (data[key] for key in LIST_KEYS if isinstance(data.get(key), list | dict)), data
        )
    if isinstance(data, dict) and all(map(is_index, data)):  # Keras lists an id, then the name
        data = {
            key: entry[-1] if entry and isinstance(entry, list) else entry
            for key, entry in data.items()
        }
    values = data.values() if isinstance(data, dict) else data if isinstance(data, list) else []
    if values and all(isinstance(value, str | int | float) and value != "" for value in values):
        if not isinstance(data, dict):
            return tuple(map(str, values))
        # A number beside text is the index: class_indices may well have digits for names.
        if not all(isinstance(value, str) for value in values):
            return in_order([(str(index), name) for name, index in data.items()])
        if all(map(is_index, data)):
            return in_order(list(data.items()))
        if all(map(is_index, values)):
            return in_order([(index, name) for name, index in data.items()])
    raise ValueError(
        "labels must be a list of names, or a mapping between names and indices, "
        "alone or under `names`"
    )


def _numbered(lines: list[str]) -> Names | None:
    """Lines such as `0 cat`, unless the numbers belong to the names, as in `10 km`."""
    for form in NUMBERED_LINES:
        matches = [match for line in lines if (match := re.fullmatch(form, line))]
        pairs = [(match["index"], match["name"]) for match in matches]
        if len(pairs) < len(lines) or len({name for _, name in pairs}) == 1 < len(pairs):
            continue  # `stage 0`, `stage 1`
        numbers = [int(index) for index, _ in pairs]
        from_zero = min(numbers) == 0 and max(numbers) < 2 * len(lines)
        shuffled_from_one = numbers != sorted(numbers) == list(range(1, len(lines) + 1))
        if from_zero or shuffled_from_one:
            return in_order(pairs)
    return None
