"""A study's folder: what was evaluated, and one line for each finished episode."""

import contextlib
import fcntl
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TextIO

from pydantic import ValidationError

from baton_client.errors import describe
from baton_service.errors import SetupError
from baton_sim.evaluation.conditions import Condition, Result

VERSION = 1


class Folder:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self._file = path, file
        self.results: dict[Condition, dict[int, Result]] = {}
        """By index."""

    @classmethod
    @contextlib.contextmanager
    def opened(cls, path: Path) -> Iterator[Self]:
        with contextlib.ExitStack() as stack:
            try:
                path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((path / "episodes.jsonl").open("a+", encoding="utf-8"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SetupError(f"--out: another evaluation is writing to {path}") from None
            except OSError as error:
                raise SetupError(f"--out: cannot write to {path}: {error.strerror}") from error
            folder = cls(path, file)
            folder._read()
            yield folder

    def claim(self, subject: dict[str, Any]) -> None:
        """Refuses to mix episodes of another policy, predictor, environment or seed with those that it holds."""
        file, subject = self.path / "study.json", json.loads(json.dumps({"version": VERSION, **subject}))
        if not self.results:
            file.write_text(json.dumps(subject, indent=2))
        try:
            held = json.loads(file.read_text())
        except (OSError, ValueError) as error:
            raise SetupError(f"--out: cannot tell what the episodes in {self.path} are of: {error}") from error
        for field, value in subject.items():
            if held.get(field) != value:
                raise SetupError(
                    f"--out: {self.path} holds a study whose {field} is {describe(held.get(field))}, "
                    f"and not {describe(value)}; choose another folder"
                )

    def add(self, result: Result) -> None:
        print(result.model_dump_json(), file=self._file, flush=True)
        self._hold(result)

    def unbroken(self) -> dict[Condition, dict[int, Result]]:
        """Each condition's episodes up to its first gap. A run that was cut off has more of the quicker tasks."""
        counts = {
            c: next(index for index in itertools.count() if index not in held) for c, held in self.results.items()
        }
        return {c: {index: self.results[c][index] for index in range(count)} for c, count in counts.items() if count}

    def _hold(self, result: Result) -> None:
        self.results.setdefault(result.condition, {})[result.index] = result

    def _read(self) -> None:
        self._file.seek(0)
        *lines, unfinished = self._file.read().split("\n")
        for number, line in enumerate(lines, 1):
            try:
                self._hold(Result.model_validate_json(line))
            except ValidationError as error:
                raise SetupError(f"--out: line {number} of {self._file.name} is not an episode") from error
        self._file.truncate(self._file.tell() - len(unfinished.encode()))
