"""`cameras.csv`, read the same however a spreadsheet saved it."""

import csv
import dataclasses
import difflib
import io
import math
import re
from pathlib import Path

from depthjax import files
from depthjax.errors import InputError
from depthjax.ops import Camera

_REQUIRED = ("name", "fx", "fy", "cx", "cy")
_NUMBERS = ("fx", "fy", "cx", "cy", "baseline_m", "depth_scale")
_COLUMNS = ("name", *_NUMBERS, "scene", "metric")
_FLAGS = {"": True, "true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class CameraRow:
    """One row. Lengths are metres."""

    camera: Camera
    baseline: float | None
    depth_scale: float | None
    scene: str
    metric: bool


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _misspelt(name: str, header: list[str]) -> bool:
    """Whether this extra column may be meant as an optional one, whose meaning would be dropped in silence."""
    absent = [column for column in ("scene", "metric") if column not in header]  # Without the others, reading fails.
    words = re.findall(r"[a-z]+", re.sub(r"(id|name)$", "", name))  # `sceneId` has lost its capital.
    return bool(difflib.get_close_matches(name, _COLUMNS, 1, 0.8)) or any(word in absent for word in words)


def _records(path: Path) -> tuple[list[tuple[int, dict[str, str]]], str]:
    """The line number and cells of each row below the header, and the separator, which the header tells."""
    if path.is_file() and path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path}: is larger than {_MAX_BYTES // 2**20} MiB")
    text = files.read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            header = next((names for row in reader if set(_REQUIRED) <= set(names := [*map(_column, row)])), None)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from error
        if header is None:
            continue
        if unknown := [name for name in header if name not in _COLUMNS and _misspelt(name, header)]:
            raise InputError(f"{path}: has a column {unknown[0]!r}; the columns are {', '.join(_COLUMNS)}")
        if twice := [name for name in _COLUMNS if header.count(name) > 1]:
            raise InputError(f"{path}: has two columns called {twice[0]}")
        for line, row in rows:
            if any(row[len(header) :]):
                raise InputError(f"{path}, line {line}: has {len(row)} cells, but the header has {len(header)}")
        return [(line, dict(zip(header, row, strict=False))) for line, row in rows if any(row)], separator
    raise InputError(f"{path}: has no header row with the columns {', '.join(_REQUIRED)}")


def _number(text: str, decimal_comma: bool) -> float:
    """Raises ValueError for anything that could be read in two ways."""
    if ("." if decimal_comma else ",") in text:
        raise ValueError("write it without a thousands separator, and with the same decimal mark as the other numbers")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError("it should be a number") from None
    if not math.isfinite(value):
        raise ValueError("it should be finite")
    return value


def _row(cells: dict[str, str], where: str, decimal_comma: bool) -> CameraRow:
    numbers = {}
    for column in _NUMBERS:
        if (text := cells.get(column, "")) or column in _REQUIRED:
            try:
                numbers[column] = _number(text, decimal_comma)
                if column not in ("cx", "cy") and numbers[column] <= 0:
                    raise ValueError("it should be above zero")
            except ValueError as error:
                raise InputError(f"{where}: {column} is {text!r}; {error}") from error
    if (flag := cells.get("metric", "").lower()) not in _FLAGS:
        raise InputError(f"{where}: metric is {flag!r}; it should be true or false")
    camera = Camera(*(numbers[column] for column in Camera._fields))
    return CameraRow(
        camera, numbers.get("baseline_m"), numbers.get("depth_scale"), cells.get("scene", ""), _FLAGS[flag]
    )


def read_cameras(path: Path) -> dict[str, CameraRow]:
    """The rows by name."""
    records, separator = _records(path)
    numbers = [cells.get(column, "") for _, cells in records for column in _NUMBERS]
    # 1,234 proves nothing; 721,5377 and 0,537 do.
    decimal_comma = any(re.fullmatch(r"-?\d+,\d+", n) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", n) for n in numbers)
    # Where a comma may be the decimal mark, 1.400 may be a number of pixels, unless one such as 721.5 proves otherwise.
    dotted = [n for n in numbers if "." in n]
    if dotted and separator != "," and not decimal_comma and all(re.fullmatch(r"[1-9]\d?\.\d{3}", n) for n in dotted):
        raise InputError(f"{path}: {dotted[0]} could be read in two ways; drop a thousands separator, or add a zero")
    rows: dict[str, CameraRow] = {}
    for line, cells in records:
        name, row = files.normal_name(cells.get("name", "")), _row(cells, f"{path}, line {line}", decimal_comma)
        if not name:
            raise InputError(f"{path}, line {line}: has no name; write * for a row that covers all images")
        if rows.setdefault(name, row) != row:
            raise InputError(f"{path}, line {line}: {name} has an earlier row with other values")
    return rows
