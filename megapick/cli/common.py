"""What the commands share: their options, their output, and their exit codes."""

import argparse
import json
import sys

import torch

from megapick.core import state
from megapick.errors import printable
from megapick.runtime.devices import DEVICES
from megapick.store import files
from megapick.store.files import Key, Store, open_store


class Failure(Exception):
    """The input was sound, but the command could not do its work."""


def store() -> Store:
    return open_store(state.current.settings.cache_dir)


def show(parsed: argparse.Namespace, data: object, text: str) -> None:
    print(json.dumps(data, indent=1) if parsed.json else text)


def tell(message: str) -> None:
    print(f"megapick: {printable(message)}", file=sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def differences(key: Key) -> list[str]:
    """How the machine that an entry is for differs from this one."""
    locations = [torch.device("cpu")]
    if key.kind == "cuda":
        locations = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = filter(None, map(DEVICES.__getitem__, locations))
    options = [files.differences(key.fingerprint, device.fingerprint()) for device in devices]
    absent = f"gpu {key.fingerprint.get('gpu')!s:.60}, and there is none here"
    return min(options, key=len, default=[absent])
