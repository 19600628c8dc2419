"""One checkpoint: a folder for each part, and a manifest that shows damage. docs/resuming.md has the format."""

import json
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from time import sleep
from typing import Any

from groupwise.checkpoint.serialization import Tensors, deserialized, serialized, unshared
from groupwise.errors import CannotWrite, GroupwiseError
from groupwise.files import files_in, flush_to_disk, remove_folder
from groupwise.runtime.distributed import Ranks

FORMAT_VERSION = 2
_FILE_BYTES = 1 << 28  # the writer holds a file in memory
_SECONDS_TO_SHOW = 60  # for which NFS may list a folder as it was


@dataclass(frozen=True)
class Checkpoint:
    """The folder of one checkpoint, which all ranks read and write together."""

    path: Path
    ranks: Ranks

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def format_version(self) -> int:
        return json.loads((self.path / "manifest.json").read_bytes())["format_version"]

    def write(self, parts: Mapping[str, Any]) -> None:
        """Writes the parts, under another name until all are complete. Unsharded tensors must be equal on all ranks."""
        ranks, unfinished = self.ranks, self.path.with_name(f".writing-{self.path.name}")
        try:
            for name, value in parts.items():
                self._write_part(unfinished / name, value)
            files = [unfinished / name for name in self._written_by_all(unfinished)]
            sums = self._checksums(files)
            ranks.lead(partial(self._complete, unfinished, {str(f.relative_to(unfinished)): sums[f] for f in files}))
        finally:
            if ranks.leads:
                remove_folder(unfinished)

    def damage(self) -> str | None:
        """Checks every file against the manifest, and says what is wrong, if anything is."""
        try:
            manifest = json.loads((self.path / "manifest.json").read_bytes())
            version, expected = manifest["format_version"], {self.path / k: v for k, v in manifest["crc32"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return "its manifest.json cannot be read"
        if version not in range(1, FORMAT_VERSION + 1):
            raise GroupwiseError(f"{self.path} has format {version}, which needs a later groupwise. Upgrade it.")
        if missing := [file for file in expected if not file.is_file()]:
            return f"{missing[0].relative_to(self.path)} is missing"
        sums = self._checksums(list(expected))
        changed = [file for file in expected if sums[file] != expected[file]]
        return f"{changed[0].relative_to(self.path)} is cut short or altered" if changed else None

    def read(self, name: str, like: Any = None, key: str | None = None) -> Any:
        """Returns a part, or one `key` of it. The tensors of `like` are filled in place, however they are sharded."""
        from torch.distributed.checkpoint import HuggingFaceStorageReader, load

        tensors: Tensors = {}
        outline = json.loads((self.path / name / "state.json").read_bytes())
        value = deserialized(outline if key is None else outline["dict"][key], like, tensors)
        self._transfer(load, tensors, storage_reader=HuggingFaceStorageReader(str(self.path / name)))
        return value

    def _write_part(self, folder: Path, value: Any) -> None:
        """Writes one part as JSON and safetensors, since torch's default layout is a pickle."""
        from torch.distributed.checkpoint import HuggingFaceStorageWriter, save

        tensors: Tensors = {}
        outline = serialized(value, tensors)
        tensors = unshared(tensors)

        def write_outline() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "state.json").write_text(json.dumps(outline), encoding="utf-8")
            flush_to_disk(folder / "state.json")

        self.ranks.lead(write_outline)
        ends = accumulate(tensor.numel() * tensor.element_size() for tensor in tensors.values())
        files = {key: 1 + end // (_FILE_BYTES * self.ranks.size) for key, end in zip(tensors, ends, strict=True)}
        self._transfer(
            save, tensors, storage_writer=HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        )

    def _transfer(self, move: Callable[..., Any], tensors: Tensors, **storage: Any) -> None:
        from torch.distributed.checkpoint import CheckpointException

        def work() -> None:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "torch.distributed is disabled")
                    move(tensors, process_group=self.ranks.group, no_dist=self.ranks.group is None, **storage)
            except CheckpointException as failure:
                raise next(error for error, _ in failure.failures.values()) from None

        if tensors:
            self.ranks.each(work, stoppable=False)

    def _written_by_all(self, unfinished: Path) -> list[str]:
        """Lists the new files. Every rank must see them all, or some wrote to a disk of their own."""
        for _ in range(_SECONDS_TO_SHOW + 1):
            seen = self.ranks.each(partial(files_in, unfinished), stoppable=False)
            if all(each == seen[0] for each in seen):
                return seen[0]
            sleep(1)
        raise CannotWrite(
            f"The ranks do not see each other's files in {self.path.parent}, so no checkpoint was made. Put output_dir "
            "on a file system that they share."
        )

    def _checksums(self, files: list[Path]) -> dict[Path, int]:
        own = files[self.ranks.rank :: self.ranks.size]
        sums = self.ranks.each(lambda: {file: _crc32(file) for file in own}, stoppable=False)
        return {file: value for part in sums for file, value in part.items()}

    def _complete(self, unfinished: Path, sums: dict[str, int]) -> None:
        manifest = unfinished / "manifest.json"
        manifest.write_text(json.dumps({"format_version": FORMAT_VERSION, "crc32": sums}, indent=2), encoding="utf-8")
        for written in (*unfinished.iterdir(), unfinished):
            flush_to_disk(written)
        unfinished.rename(self.path)
        flush_to_disk(self.path.parent)


def _crc32(file: Path) -> int:
    total = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            total = zlib.crc32(block, total)
    return total
