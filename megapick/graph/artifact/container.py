"""The file itself: a header, and then aligned blocks of bytes that are mapped and never copied."""

import ctypes
import json
import mmap
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from megapick.errors import FileError
from megapick.graph.artifact.parsers import as_list, entry_of
from megapick.runtime import packing
from megapick.store.fields import part, whole

FORMAT = 1

_MAGIC = b"megapick"
_PREFIX = struct.Struct("<8sQQ16s")  # the magic, the format, the header's length and its hash
_ALIGNMENT = 64
_PAGE = 1 << 16  # no system's is larger
_LONGEST_HEADER = 256 << 20


class _Block(NamedTuple):
    offset: int  # in bytes, from the start of the file
    length: int
    digest: str


def _padding(length: int, alignment: int) -> bytes:
    return bytes(-length % alignment)


def _rounded_up(length: int, alignment: int) -> int:
    return length + -length % alignment


class Writer:
    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._by_hash: dict[str, int] = {}

    def add(self, dense: torch.Tensor) -> int:
        """Equal bytes are written once. Returns the number of their block."""
        digest = packing.hash_of([dense]).hex()
        if digest not in self._by_hash:
            self._by_hash[digest] = len(self._blocks)
            self._blocks.append(dense)
        return self._by_hash[digest]

    def write(self, path: Path, header: dict[str, Any]) -> None:
        blocks, offset = [], 0
        for digest, tensor in zip(self._by_hash, self._blocks, strict=True):
            blocks.append([offset, tensor.nbytes, digest])
            offset += _rounded_up(tensor.nbytes, _ALIGNMENT)
        text = json.dumps(header | {"blocks": blocks}, separators=(",", ":")).encode()
        start = _PREFIX.pack(_MAGIC, FORMAT, len(text), xxhash.xxh3_128_digest(text)) + text
        with path.open("wb") as file:
            file.write(start + _padding(len(start), _PAGE))
            for tensor in self._blocks:
                file.write(packing.bytes_of(tensor))
                file.write(_padding(tensor.nbytes, _ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())


class Reader:
    """A block is checked when it is first asked for, so one that is never needed is never read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            prefix, size = file.read(_PREFIX.size), os.fstat(file.fileno()).st_size
            if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
                raise FileError(f"{path} is not a program that megapick.save wrote")
            _, version, length, digest = _PREFIX.unpack(prefix)
            if version != FORMAT:
                advice = "upgrade megapick" if version > FORMAT else "it is damaged"
                raise FileError(
                    f"{path} has format {version}, and this release reads {FORMAT}: {advice}"
                )
            text = file.read(min(length, size, _LONGEST_HEADER))
            if len(text) != length or xxhash.xxh3_128_digest(text) != digest:
                raise FileError(f"{path} is damaged: its header is not the one that was written")
            self._pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.digest = digest  # which covers the blocks' hashes too
        self.header = json.loads(text)
        self._start = _rounded_up(_PREFIX.size + length, _PAGE)
        self._blocks = part(self.header, "blocks", self._parse_blocks)
        self._checked: dict[int, torch.Tensor] = {}

    def _parse_blocks(self, data: Any) -> list[_Block]:
        return [self._parse_block(block) for block in as_list(data)]

    def _parse_block(self, data: Any) -> _Block:
        offset, length, digest = data
        offset, length = self._start + whole(0)(offset), whole(0)(length)
        if offset + length > len(self._pages):
            raise ValueError("a block ends after the file, which may have been cut short")
        if offset % _ALIGNMENT:
            raise ValueError("a block is not aligned")
        return _Block(offset, length, digest)

    def length_of(self, number: Any) -> int:
        return entry_of(self._blocks, number).length

    def unchecked(self, number: int) -> torch.Tensor:
        """A block's bytes, read-only, with no look at its hash.

        Its storage is just the block, so torch refuses a view beyond it.
        """
        if not (length := self.length_of(number)):
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        # By address, since torch warns of a buffer that is read-only.
        address = np.frombuffer(self._pages, np.uint8).ctypes.data + self._blocks[number].offset
        memory: Any = (ctypes.c_char * length).from_address(address)
        memory.pages = self._pages  # which must outlive the tensor
        with torch.inference_mode(False):
            return torch.frombuffer(memory, dtype=torch.uint8)

    def checked(self, number: int) -> torch.Tensor:
        if number not in self._checked:
            block = self.unchecked(number)
            if packing.hash_of([block]).hex() != self._blocks[number].digest:
                raise FileError(f"{self.path} is damaged: a weight is not the one that was written")
            self._checked[number] = block
        return self._checked[number]
