"""A folder of finished tasks. The manual describes its format.

Every task appears whole, by a rename, and what a lane holds does not depend on who computed it. So writers need no
lock, and a file that a crash has torn fails its checksum and is simply computed again.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

FORMAT = "darkmatter-sweep"
NEWEST_VERSION = 2
_MANIFEST = "sweep.json"
_DIFFERENCES = {
    "key": "key (or choice of common random numbers)",
    "grid": "grid",
    "function": "function (its code, the values that it reads, or the version of JAX or of this package)",
}


class Task(NamedTuple):
    """The outputs of the lanes from ``start`` up to ``stop``."""

    start: int
    stop: int
    outputs: list[np.ndarray]


def digest(stored: Any, *, sort_keys: bool = True) -> str:
    """The SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(stored, sort_keys=sort_keys).encode()).hexdigest()


def _is_intact(manifest: dict[str, Any]) -> bool:
    """Whether a manifest agrees with its own digests. The oldest have no ``checksum``, but digest their grid."""
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    try:
        return (
            manifest["stamp"] == digest(manifest["identity"])
            and manifest["identity"]["grid"] == digest(manifest["grid"], sort_keys=False)
            and manifest.get("checksum", digest(rest)) == digest(rest)
        )
    except KeyError, TypeError:
        return False


class Checkpoint:
    """The files of one sweep."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest: dict[str, Any] = {}

    def open(self) -> None:
        """Read what the folder says that it holds."""
        if (manifest := self._read_manifest()) is None:
            raise ValueError(
                f"There is no checkpoint in {self.folder}. Check the path, or repeat the call that made it."
            )
        if not _is_intact(manifest):
            raise ValueError(
                f"The checkpoint in {self.folder} has been altered: the grid or another part of its {_MANIFEST} is not "
                "what was saved. Restore that file, or repeat the call that made it, which keeps the finished runs."
            )
        self.manifest = manifest

    def claim(self, identity: dict[str, str], description: dict[str, Any], replications: int) -> None:
        """Make the folder this sweep's, or refuse it untouched."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.manifest = {"format": FORMAT, "stamp": digest(identity), "identity": identity} | description
        stored = self._read_manifest()
        if stored is None or not _is_intact(stored):
            # Without a manifest, the stamps of any tasks show whose folder this is.
            if next(self.tasks(), None) is None and stored is None:
                self._require_no_other_file()
            stored = self.manifest
        self._require_identity(stored["identity"])

        self.manifest["replications"] = sorted({*stored.get("replications", []), replications})
        text = json.dumps(self.manifest | {"checksum": digest(self.manifest)})
        self._write(_MANIFEST, lambda file: file.write(text.encode()))
        (self.folder / f"replications-{replications}").touch()

    def save(self, task: Task) -> None:
        """Store one task."""
        self._save_arrays(f"lanes-{task.start:012d}-{task.stop:012d}.npz", task.outputs)

    def tasks(self) -> Iterator[Task]:
        """Each task that is stored whole, in the order of its lanes."""
        for path in sorted(self.folder.glob("lanes-*.npz")):
            lanes = re.fullmatch(r"lanes-(\d+)-(\d+)", path.stem)
            if lanes and (outputs := self._load_arrays(path)) is not None:
                task = Task(int(lanes[1]), int(lanes[2]), outputs)
                if [len(output) for output in outputs] == [task.stop - task.start] * len(self.manifest["arrays"]):
                    yield task

    def save_intervals(self, replications: int, arrays: Sequence[np.ndarray]) -> None:
        """Store a finished sweep's confidence intervals."""
        self._save_arrays(f"intervals-{replications}.npz", arrays)

    def intervals(self, replications: int) -> list[np.ndarray] | None:
        """What ``save_intervals`` stored, if anything."""
        return self._load_arrays(self.folder / f"intervals-{replications}.npz")

    def finished_replications(self, cells: int) -> int:
        """The most replications that a call asked for and that are all stored."""
        reached = 0
        last = 0
        for task in self.tasks():
            reached = max(reached, task.stop) if task.start <= reached else reached
            last = max(last, task.stop)
        markers = (re.fullmatch(r"replications-(\d+)", path.name) for path in self.folder.glob("replications-*"))
        requested = [*self.manifest.get("replications", []), *(int(marker[1]) for marker in markers if marker)]
        # Lanes beyond every request show that its marker is lost, since copying programs skip empty files.
        if last == reached > cells * max(requested, default=0) and reached % cells == 0:
            return reached // cells
        if finished := [replications for replications in requested if replications * cells <= reached]:
            return max(finished)
        raise ValueError(f"The sweep in the checkpoint {self.folder} is unfinished. Repeat its call to resume it.")

    def _read_manifest(self) -> dict[str, Any] | None:
        """The manifest, or None if that file is absent or torn."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_text("utf-8"))
        except FileNotFoundError, ValueError:
            return None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self._not_a_checkpoint()
        if manifest.get("version") not in range(1, NEWEST_VERSION + 1):
            raise ValueError(f"The checkpoint in {self.folder} is from a newer release. Upgrade to open it.")
        return manifest

    def _require_identity(self, stored: dict[str, str]) -> None:
        ours = self.manifest["identity"]
        if differences := [text for part, text in _DIFFERENCES.items() if stored[part] != ours[part]]:
            raise self._foreign(f"it has another {' and another '.join(differences)}")

    def _require_no_other_file(self) -> None:
        """Refuse to replace a file of the manifest's name, unless it is a torn manifest."""
        opening = json.dumps({"format": FORMAT}).encode()[:-1]
        with contextlib.suppress(FileNotFoundError):
            if not opening.startswith((self.folder / _MANIFEST).read_bytes()[: len(opening)].rstrip(b"\0")):
                raise self._not_a_checkpoint()

    def _not_a_checkpoint(self) -> ValueError:
        return ValueError(f"{self.folder} is not a checkpoint: its {_MANIFEST} is another file. Use another folder.")

    def _foreign(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint in {self.folder} is from another sweep: {reason}. It was left as it is, and dm.load_sweep "
            "opens it if it is finished. Use another folder."
        )

    def _save_arrays(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        self._write(name, lambda file: np.savez(file, *arrays, stamp=self.manifest["stamp"]))

    def _load_arrays(self, path: Path) -> list[np.ndarray] | None:
        """The arrays in a file, or None if it is absent or damaged."""
        try:
            with path.open("rb") as file, np.load(file) as stored:
                if stored["stamp"] == self.manifest["stamp"]:
                    return [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
        except Exception:  # damage raises many kinds, and every one means that the work must be done again
            return None
        raise self._foreign(f"{path.name} has another stamp")

    def _write(self, name: str, write: Callable[[IO[bytes]], Any]) -> None:
        temporary = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            with temporary.open("wb") as file:
                write(file)
            os.replace(temporary, self.folder / name)
        except OSError as error:
            error.add_note(f"The checkpoint in {self.folder} keeps all that was saved. The same call resumes from it.")
            raise
        finally:
            temporary.unlink(missing_ok=True)
