"""The settings of `check`: `[tool.tensorlike]` in pyproject.toml, or `[tensorlike]` in setup.cfg."""

import configparser
import contextlib
import dataclasses
import difflib
import fnmatch
import glob
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from fx_passes._check.findings import CODES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FILES = ("pyproject.toml", "setup.cfg")


class SettingsError(ValueError):
    """The settings cannot be read, or name something that does not exist."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """Paths and patterns start from `root`, the folder of the file that holds the settings."""

    root: Path = dataclasses.field(default_factory=Path.cwd)
    paths: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    timeout: float = 15.0  # seconds for one call
    memory: float = 4.0  # GiB for one function
    runs: int = 64  # combinations of options for one function
    factories: Mapping[str, str] = dataclasses.field(default_factory=dict)
    examples: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def replace(self, given: Mapping[str, object]) -> "Settings":
        """A copy with the values of a file or of the command line, each of which may still be text."""
        result = self
        for key, value in given.items():
            if key not in _READERS:
                raise SettingsError(f"unknown setting {key!r}{suggestion(key, _READERS)}")
            try:
                result = dataclasses.replace(result, **{key: _READERS[key](value)})  # type: ignore[arg-type]  # each reader gives its field's type
            except SettingsError as error:
                raise SettingsError(f"{key}: {error}") from None
        return result

    def targets(self) -> list[str]:
        """What `paths` names: files or folders, which may be given by a pattern, or else packages."""
        found = (sorted(glob.glob(each, root_dir=self.root, recursive=True)) for each in self.paths)
        return [
            target
            for each, paths in zip(self.paths, found, strict=True)
            for target in [str(self.root / path) for path in paths] or [each]
        ]

    def excludes_file(self, file: Path) -> bool:
        """Whether a pattern matches the file's path from the root, or that of a folder around it."""
        path = Path(os.path.relpath(file, self.root))
        patterns = [Path(pattern).as_posix() for pattern in self.exclude]
        return any(
            fnmatch.fnmatchcase(part.as_posix(), each)
            for each in patterns
            for whole in [file if os.path.isabs(each) else path]
            for part in (whole, *whole.parents[:-1])
        )

    def excludes_name(self, name: str) -> bool:
        """Whether a pattern matches a dotted name, or the class or module around it."""
        return any(fnmatch.fnmatchcase(name, each + end) for each in self.exclude for end in ("", ".*"))


def read_settings(folder: Path) -> Settings:
    """The settings in the nearest file that has any, from `folder` up to the top of its repository."""
    for each in (folder.absolute(), *folder.absolute().parents):
        files = [each / name for name in _FILES if _mentions_us(each / name)]
        found = [settings for settings in map(settings_in, files) if settings is not None]
        if len(found) > 1:
            raise SettingsError(f"both {' and '.join(map(os.path.relpath, files))} have settings; keep one")
        if found:
            return found[0]
        if (each / ".git").exists():
            break
    return Settings(folder.absolute())


def _mentions_us(file: Path) -> bool:
    """A fault in a file that is only for other tools is none of our business."""
    try:
        return b"tensorlike" in file.read_bytes().replace(b"\0", b"").lower()
    except OSError:
        return file.is_file()  # reading it again says why


def settings_in(file: Path) -> Settings | None:
    """The settings of one file; None if it has no section for them."""
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if "\0" in text:
            raise SettingsError("it seems to be UTF-16; save it as UTF-8")
        section = _toml_section(text) if file.suffix == ".toml" else _ini_section(text)
        return None if section is None else Settings(file.absolute().parent).replace(section)
    except (OSError, ValueError, configparser.Error) as error:
        raise SettingsError(f"{os.path.relpath(file)}: {getattr(error, 'strerror', None) or error}") from None


def _toml_section(text: str) -> Mapping[str, object] | None:
    document = tomllib.loads(text)
    if "tensorlike" in document:
        raise SettingsError("the table is called [tool.tensorlike], not [tensorlike]")
    tools = document.get("tool")
    section = tools.get("tensorlike") if isinstance(tools, dict) else None
    if section is not None and not isinstance(section, dict):
        raise SettingsError("tool.tensorlike must be a table")
    return section


def _ini_section(text: str) -> Mapping[str, object] | None:
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=("#", ";"), default_section=""
    )
    parser.read_string(text)
    for name in parser.sections():
        if name != "tensorlike" and re.match(r"(tool[:.])?tensorlike\b", name.strip().lower()):
            raise SettingsError(f"the section is called [tensorlike], not [{name}]")
    return dict(parser["tensorlike"]) if "tensorlike" in parser else None


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else f"; expected one of {', '.join(known)}"


def _words(value: object) -> tuple[str, ...]:
    words = value
    if isinstance(value, str):  # in setup.cfg people write the quotes and the brackets of TOML too
        quoted = re.findall(r"""(?:^|[\s,\[])["']([^"']*)["']""", value)
        words = quoted if value.lstrip("[ \n")[:1] in ("'", '"') else re.split(r"[,\n]", value)
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
        raise SettingsError(f"expected a list of strings, got {value!r}")
    return tuple(word.strip() for word in words if word.strip())


def read_codes(value: object) -> tuple[str, ...]:
    for code in _words(value):
        if code not in CODES:
            raise SettingsError(f"unknown code {code!r}{suggestion(code, CODES)}")
    return _words(value)


def _flag(value: object) -> bool:
    flag = configparser.ConfigParser.BOOLEAN_STATES.get(str(value).lower())
    if flag is None:
        raise SettingsError(f"expected true or false, got {value!r}")
    return flag


def _amount(value: object) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (amount := float(str(value))) <= 1e6:
            return amount
    raise SettingsError(f"expected a number above 0 and at most a million, got {value!r}")


def _count(value: object) -> int:
    if (amount := _amount(value)) != math.floor(amount):
        raise SettingsError(f"expected a whole number, got {value!r}")
    return int(amount)


def _functions(value: object, prefix: str = "") -> dict[str, str]:
    """Dotted names, each with a `module:function`. TOML makes nested tables of a key without quotes."""
    if isinstance(value, str):
        value = {
            name.strip(): rest.strip() for name, _, rest in (line.partition("=") for line in _words(value))
        }
    if not isinstance(value, dict):
        raise SettingsError(f"expected a table of names, got {value!r}")
    functions: dict[str, str] = {}
    for name, function in value.items():
        if isinstance(function, dict):
            functions |= _functions(function, f"{prefix}{name}.")
        elif isinstance(function, str) and re.fullmatch(r"[\w.]+:[\w.]+", function):
            functions[prefix + name] = function
        else:
            raise SettingsError(f"expected module:function for {prefix}{name}, got {function!r}")
    return functions


_READERS: dict[str, Callable[[object], object]] = {
    "paths": _words,
    "exclude": _words,
    "ignore": read_codes,
    "strict": _flag,
    "timeout": _amount,
    "memory": _amount,
    "runs": _count,
    "factories": _functions,
    "examples": _functions,
}
