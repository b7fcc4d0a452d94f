"""The settings in a model's JSON files, checked as they are read. Errors name the file and the key."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from mnnjax._formats.checked_file import Source

_REQUIRED: Any = object()


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


class Settings:
    """A JSON object. Null stands for a key that is absent, as it does in Transformers."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path, self.values, self._prefix = path, values, prefix

    @classmethod
    def read(cls, source: Source) -> Self:
        text = source.read(0, source.size, "the settings")
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise source.damaged(f"it is not readable JSON ({error})") from None
        if not isinstance(values, dict):
            raise source.damaged("it is not a JSON object")
        return cls(source.path, values)

    @classmethod
    def if_present(cls, path: Path) -> Self:
        return cls.read(Source(path)) if path.is_file() else cls(path, {})

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def refusal(self, key: str, rule: str) -> ValueError:
        return ValueError(f"{self.path} has {self._prefix}{key}={self.values.get(key)!r:.200}, but {rule}.")

    def _get(self, key: str, default: Any, is_valid: Callable[[Any], bool], kind: str) -> Any:
        if key in self and not is_valid(self.values[key]):
            raise self.refusal(key, f"it must be {kind}")
        if key not in self and default is _REQUIRED:
            raise ValueError(
                f"{self.path} has no {self._prefix + key!r}. Use the file that came with the model."
            )
        return self.values[key] if key in self else default

    def size(self, key: str, default: int = _REQUIRED, low: int = 1) -> int:
        kind = f"a whole number of at least {low}"
        return self._get(key, default, lambda value: type(value) is int and low <= value < 2**63, kind)

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return float(self._get(key, default, lambda each: _is_number(each) and each > 0, "a positive number"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, lambda value: value in (True, False), "true or false"))

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return self._get(key, default, lambda value: isinstance(value, str), "a string")

    def _several(self, key: str, default: Any, is_valid: Callable[[Any], bool], kind: str) -> tuple[Any, ...]:
        def listed(value: Any) -> tuple[Any, ...]:
            return tuple(value) if isinstance(value, list | tuple) else (value,)

        kind = f"{kind} or a list of them"
        return listed(self._get(key, default, lambda value: all(map(is_valid, listed(value))), kind))

    def indices(self, key: str, default: tuple[int, ...]) -> tuple[int, ...]:
        return self._several(key, default, _is_index, "a whole number")

    def numbers(self, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
        return self._several(key, default, _is_number, "a finite number")

    def texts(self, key: str, default: tuple[str, ...]) -> tuple[str, ...]:
        return self._several(key, default, lambda value: isinstance(value, str), "a string")

    def section(self, key: str) -> Self:
        values = self._get(key, {}, lambda value: isinstance(value, dict), "a JSON object")
        return type(self)(self.path, values, f"{self._prefix}{key}.")

    def require(self, **supported: Any) -> None:
        """Refuses any of these keys that is present with another value."""
        for key, value in supported.items():
            if key in self and self.values[key] != value:
                raise self.refusal(key, f"only {value!r} is supported")
