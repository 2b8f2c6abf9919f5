"""Write the tuning file, and the journal of trials beside it. Any number of tuners may at once."""

import collections
import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs
import filelock

from treadle import ScheduleError
from treadle.pipeline._winners import Winner
from treadle.runtime._compiling._tuning_file import format_winners, read_winners
from treadle.tuning._jobs import Trial

_JOURNAL_VERSION = 1


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = Path(os.path.realpath(path))  # a link to a shared file must stay a link
        self._journal = Path(f"{self._file}.trials")
        self.winners()  # a file that cannot be read is never written over
        # A rename would replace it all the same, and so would anything that root does.
        if os.path.exists(path) and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise ScheduleError(
                f"the tuning file {path} is read-only. Name a copy of it with --tuning FILE."
            )
        self.update(lambda winners: winners)

    def winners(self) -> list[Winner]:
        return list(read_winners(self.path)) if os.path.exists(self.path) else []

    def update(self, change: Callable[[list[Winner]], list[Winner]]) -> None:
        """`change` sees what other tuners have stored. A reader sees the old file or the new."""
        with self._locked():
            existed, before = self._file.exists(), self.winners()
            if (after := change(list(before))) == before and existed:
                return
            partial = self._file.with_name(f".{self._file.name}.partial")
            with open(partial, "w", encoding="utf-8") as file:
                file.write(format_winners(after))
                file.flush()
                os.fsync(file.fileno())
            if existed:
                shutil.copymode(self._file, partial)
            partial.replace(self._file)

    def trials(self) -> dict[str, list[Trial]]:
        """By their context. A line that is torn, or of another release, is only a trial to redo."""
        found = collections.defaultdict(list)
        with self._locked(), contextlib.suppress(FileNotFoundError):
            for line in self._journal.read_bytes().splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    if (record := json.loads(line))["version"] == _JOURNAL_VERSION:
                        found[record["context"]].append(Trial(**record["trial"]))
        return found

    def record(self, context: str, trial: Trial) -> None:
        record = {"version": _JOURNAL_VERSION, "context": context, "trial": attrs.asdict(trial)}
        with self._locked(), open(self._journal, "a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            line = json.dumps(record).encode() + b"\n"
            file.write(b"\n" + line if torn else line)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            # If its folder is there but can hold no file, `filelock` would try for ever.
            (lock := Path(f"{self._file}.lock")).open("ab").close()
            with filelock.FileLock(lock):
                yield
        except OSError as error:
            cause = error.strerror
            raise ScheduleError(f"cannot write the tuning file {self.path}: {cause}") from None
