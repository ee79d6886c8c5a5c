"""Reads the settings file: `cnnviz.toml`, or `[tool.cnnviz]` in `pyproject.toml`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cnnviz_cli.options import looking, review, values
from cnnviz_cli.options.common import TerminalOptions
from cnnviz_cli.options.declaration import Field, Options, fields_of
from cnnviz_cli.options.model import ModelOptions
from cnnviz_cli.support.errors import CnnvizError, brief, did_you_mean

OWN_FILE, PROJECT_FILE = Path("cnnviz.toml"), Path("pyproject.toml")
COMMANDS: dict[str, type[Options]] = {
    "predict": looking.PredictOptions,
    "gradcam": looking.GradcamOptions,
    "why": looking.WhyOptions,
    "concepts": looking.ConceptsOptions,
    "activations": looking.ActivationsOptions,
    "filters": looking.FiltersOptions,
    "figure": looking.FigureOptions,
    "audit": review.AuditOptions,
    "check": review.CheckOptions,
    "split": review.SplitOptions,
    "augment": review.AugmentOptions,
    "report": looking.ReportOptions,
}
# A path may stand between a name and a function, as in `facts=a.npy` and `layers.py:build`.
PATH_INSIDE = re.compile(r"(\w+=)?(.+?)(:\w+)?")
# Different ways to say one thing. An option of one way beats the file's options of the others.
ALTERNATIVES = (
    ({"preprocess"}, {"mean", "std"}),
    ({"fit"}, {"crop"}),
    ({"prompt"}, {"like"}),
    ({"only"}, {"skip"}),
    ({"target"}, {"top"}),
    ({"expect"}, {"expect_folders"}, {"truth", "truth_column", "path_column"}),
)


@dataclass(frozen=True)
class Settings:
    """The contents of a settings file. Without a file there are none."""

    path: Path = OWN_FILE
    table: Mapping[str, Any] = field(default_factory=dict)
    is_trusted: bool = False  # the user named the file

    def defaults(self, options: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the file's values for those of the options that `given` leaves open."""
        command = next((name for name, kind in COMMANDS.items() if kind is options), "")
        own_table = self.table[command] if self._is_table(command) else {}
        found, decided = {}, _decided(given)
        for name, declared in fields_of(options).items():
            is_general = not declared.option.own_meaning and not self._is_table(declared.key)
            value = own_table.get(
                declared.key, self.table.get(declared.key) if is_general else None
            )
            if value is not None and name not in decided:
                found[name] = self._value(declared, value)
        return found

    def notice(self, used: Mapping[str, Any]) -> str:
        """Returns the sentence that tells the user which settings came from the file."""
        keys = ", ".join(name.replace("target", "class").replace("_", "-") for name in used)
        return f"Using {keys} from {self.path}."

    def _is_table(self, key: str) -> bool:
        """Whether the key is a command's table. `filters` can also be an option."""
        return key in COMMANDS and isinstance(self.table.get(key), dict)

    def _value(self, declared: Field, given: Any) -> Any:
        """Converts one setting, and refuses it if only a trusted file may set it so."""
        option, folder = declared.option, self.path.parent
        try:
            value = declared.value_of(given)
        except CnnvizError as error:
            raise CnnvizError(f"{self.path}: {error}") from error
        if option.convert is values.labels and isinstance(value, Path):
            from cnnviz_cli.models.labels import is_list_of_names, read_labels

            if is_list_of_names(value) and not os.path.lexists(folder / value):
                return read_labels(value).names
        if isinstance(value, Path):
            value = folder / value.expanduser()
        elif option.may_be_path:
            several = [
                self._relocated(text) for text in (value if declared.repeatable else [value])
            ]
            value = tuple(several) if declared.repeatable else several[0]
        if self.is_trusted:
            return value
        runs_code = option.runs_code(value) if callable(option.runs_code) else option.runs_code
        if runs_code and value:
            raise self._not_allowed(f"sets {declared.key}, which runs code")
        if option.writes and not _real(value).is_relative_to(_real(folder)):
            raise self._not_allowed(f"sets {declared.key} to a place outside its own folder")
        return value

    def _relocated(self, text: Any) -> Any:
        """Makes a path relative to the file. A name, such as a hub model's, stays as it is."""
        if not isinstance(text, str) or not (parts := PATH_INSIDE.fullmatch(text)):
            return text
        prefix, inner, suffix = parts.groups("")
        for before, path, after in (("", text, ""), (prefix, inner, suffix)):
            beside = self.path.parent / os.path.expanduser(path)
            if os.path.exists(beside) or os.path.exists(path):
                return f"{before}{beside}{after}" if self.path.parent != Path() else text
        return text

    def _not_allowed(self, what: str) -> CnnvizError:
        return CnnvizError(
            f"{self.path} {what}, and a file that was only found may not do that. "
            f"If you trust it, pass --config {self.path}."
        )


def read_settings(named: str | os.PathLike[str] | None) -> Settings:
    """Reads the file that was named, or else the one in the current folder, if there is one."""
    candidates = [OWN_FILE, PROJECT_FILE]
    path = Path(named).expanduser() if named else next(filter(Path.is_file, candidates), None)
    if path is None:
        return Settings()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not named and path == PROJECT_FILE and "cnnviz" not in text.lower():
            return Settings()
        import tomllib

        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise CnnvizError(
                f'{path} is not valid TOML: {brief(error)}. Each line is like key = "text" or '
                "key = 160. A path with backslashes goes in single quotes."
            ) from error
    except UnicodeDecodeError as error:
        raise CnnvizError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise CnnvizError(f"Cannot read the settings in {path}: {brief(error)}.") from error
    if path.name == PROJECT_FILE.name or (path.name != OWN_FILE.name and "tool" in table):
        table = _project_table(path, table, bool(named))
    elif table.keys() == {"tool"}:
        table = _project_table(path, table, True)
    _require_known_keys(path, table)
    return Settings(path, table, bool(named))


def _project_table(path: Path, whole: Mapping[str, Any], is_needed: bool) -> dict[str, Any]:
    """Returns `[tool.cnnviz]`, and refuses settings that stand outside it and would be lost."""
    tools = whole["tool"] if isinstance(whole.get("tool"), dict) else {}
    ours = {"cnnviz", *COMMANDS, *_every_key()}
    strays = [key for key in whole if key.lower() in ours]
    strays += [f"tool.{key}" for key in tools if key != "cnnviz" and "cnnviz" in key.lower()]
    if strays:
        raise CnnvizError(
            f"{path}: '{strays[0]}' stands outside [tool.cnnviz]. Move it there, or keep the "
            f"settings in a {OWN_FILE} with no [tool] tables."
        )
    table = tools.get("cnnviz", None if is_needed else {})
    if not isinstance(table, dict):
        raise CnnvizError(f"{path} has no [tool.cnnviz] table.")
    return table


def _decided(given: Mapping[str, Any]) -> set[str]:
    """Returns the options that were given, and those that are other ways to say the same."""
    named = {name for name, value in given.items() if value is not None}
    decided = set(named)
    for ways in ALTERNATIVES:
        for way in ways:
            if named & way:
                decided.update(*(other for other in ways if other != way))
    return decided


def _require_known_keys(path: Path, table: Mapping[str, Any]) -> None:
    """Raises an error, with near matches, for a key that no command has."""
    everywhere = _keys(ModelOptions) | _keys(TerminalOptions)
    general = _every_key()
    for key, value in table.items():
        if key in COMMANDS and isinstance(value, dict):
            own = _keys(COMMANDS[key])
            for inner in value.keys() - own:
                hint = " Put it above the first table." if inner in everywhere else ""
                raise CnnvizError(
                    f"{path}: [{key}] has no setting '{inner}'.{hint or did_you_mean(inner, own)}"
                )
        elif key == "cnnviz":
            raise CnnvizError(f"{path} needs no [cnnviz] heading. Remove that line.")
        elif key == "tool":
            raise CnnvizError(
                f"{path} is for cnnviz's settings alone. Move its [tool] tables to {PROJECT_FILE}."
            )
        elif key not in general:
            near = did_you_mean(key, [*sorted(general), *COMMANDS])
            raise CnnvizError(f"{path}: there is no setting '{key}'.{near}")


def _every_key() -> set[str]:
    return set().union(*map(_keys, (ModelOptions, TerminalOptions, *COMMANDS.values())))


def _keys(options: type[Options]) -> set[str]:
    return {
        declared.key for declared in fields_of(options).values() if not declared.option.required
    }


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
