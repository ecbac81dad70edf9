"""A folder of finished tasks. The manual describes its format.

Every file appears whole, by a rename, and what a lane holds does not depend on who computed it. So writers need no
lock, and a file that a crash has torn fails its checksum and is simply computed again.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

FORMAT, VERSION = "darkmatter-sweep", 1
_MANIFEST = "sweep.json"
_DIFFERENCES = {
    "key": "key (or choice of common random numbers)",
    "grid": "grid",
    "function": "function (its code, the values that it reads, or the version of JAX or of this package)",
}


class Checkpoint:
    """The files of one sweep."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()

    def manifest(self) -> dict[str, Any] | None:
        """What the folder says that it holds, or None if that file is absent or torn."""
        try:
            manifest = json.loads((self.folder / _MANIFEST).read_text("utf-8"))
        except (FileNotFoundError, ValueError):
            return None
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise self._not_a_checkpoint()
        if manifest["version"] > VERSION:
            raise ValueError(f"The checkpoint in {self.folder} is from a newer release. Upgrade to open it.")
        return manifest

    def claim(self, identity: dict[str, str], description: dict[str, Any], replications: int) -> str:
        """Make the folder this sweep's, or refuse it untouched. Returns the stamp that its tasks carry."""
        stamp = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        self.folder.mkdir(parents=True, exist_ok=True)
        if self.manifest() is None:
            # Without a manifest, the stamps of any tasks show whose folder this is.
            if next(self.tasks(stamp, len(description["arrays"])), None) is None:
                self._require_no_other_file()
            text = json.dumps(
                {"format": FORMAT, "version": VERSION, "stamp": stamp, "identity": identity} | description
            )
            self._write(_MANIFEST, lambda file: file.write(text.encode()), self._publish_manifest)
        stored = (self.manifest() or {})["identity"]
        if differences := [text for part, text in _DIFFERENCES.items() if stored[part] != identity[part]]:
            raise self._foreign(f"it has another {' and another '.join(differences)}")
        (self.folder / f"replications-{replications}").touch()
        return stamp

    def _require_no_other_file(self) -> None:
        """Refuse to replace a file of the manifest's name, unless it is a torn manifest."""
        path, opening = self.folder / _MANIFEST, json.dumps({"format": FORMAT}).encode()[:-1]
        if path.exists() and not opening.startswith(path.read_bytes()[: len(opening)].rstrip(b"\0")):
            raise self._not_a_checkpoint()

    def _not_a_checkpoint(self) -> ValueError:
        return ValueError(f"{self.folder} is not a checkpoint: its {_MANIFEST} is another file. Use another folder.")

    def _foreign(self, reason: str) -> ValueError:
        return ValueError(f"The checkpoint in {self.folder} is from another sweep: {reason}. Use another folder.")

    def _publish_manifest(self, temporary: Path, path: Path) -> None:
        # Unlike a rename, a link fails if another writer has just claimed the folder.
        try:
            os.link(temporary, path)
        except FileExistsError:
            if self.manifest() is None:
                os.replace(temporary, path)

    def _write(
        self, name: str, write: Callable[[IO[bytes]], Any], publish: Callable[[Path, Path], Any] = os.replace
    ) -> None:
        temporary = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            with temporary.open("wb") as file:
                write(file)
            publish(temporary, self.folder / name)
        except OSError as error:
            error.add_note(f"The checkpoint in {self.folder} keeps all that was saved. The same call resumes from it.")
            raise
        finally:
            temporary.unlink(missing_ok=True)

    def save(self, stamp: str, start: int, stop: int, outputs: list[np.ndarray]) -> None:
        """Store one task."""
        self._write(f"lanes-{start:012d}-{stop:012d}.npz", lambda file: np.savez(file, *outputs, stamp=stamp))

    def tasks(self, stamp: str, arrays: int) -> Iterator[tuple[int, int, list[np.ndarray]]]:
        """Each task that is stored whole, in the order of its lanes."""
        for path in sorted(self.folder.glob("lanes-*.npz")):
            if not (lanes := re.fullmatch(r"lanes-(\d+)-(\d+)", path.stem)):
                continue
            try:
                with path.open("rb") as file, np.load(file) as stored:
                    is_ours = stored["stamp"] == stamp
                    outputs = [stored[f"arr_{index}"] for index in range(arrays if is_ours else 0)]
            except Exception:  # damage raises many kinds, and every one means that the task must be run again
                continue
            if not is_ours:
                raise self._foreign(f"{path.name} has another stamp")
            yield int(lanes[1]), int(lanes[2]), outputs

    def requested(self) -> list[int]:
        """Each number of replications that a call has asked for."""
        names = (re.fullmatch(r"replications-(\d+)", path.name) for path in self.folder.glob("replications-*"))
        return [int(name[1]) for name in names if name]
