"""Read and decode photos on every core, and each only once."""

import hashlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshrun import progress
from meshrun.config.workspace import Workspace
from meshrun.data.cache import Cache, open_cache
from meshrun.data.images import decoding
from meshrun.data.images.examples import Collection, Example, Listing, Skipped
from meshrun.data.storage.file import File, check_image_size
from meshrun.data.storage.identities import UNREADABLE, identities, in_threads, threads_for
from meshrun.errors import InputError, TransientError
from meshrun.threads import CORES, prefetched

_DECODERS = threading.Semaphore(CORES)


class Form(NamedTuple):
    """What a photo is decoded into."""

    shape: tuple[int, int, int]
    resize: str


def sort_out(files: Sequence[File]) -> tuple[list[File], list[Skipped]]:
    """The images, and the other files."""
    verdicts = in_threads(File.is_image, files)
    others = {file.name for file, is_image in zip(files, verdicts, strict=True) if not is_image}
    images = [file for file in files if file.name not in others]
    return images, [Skipped(name, "it is no image") for name in sorted(others)]


def sign(listing: Listing, workspace: Workspace) -> str:
    """Give each example its key, and return a hash of all that its source would prepare."""
    for example, file in listing.photos:
        check_image_size(example.path, file.size)
    digest = hashlib.sha256(
        json.dumps([decoding.VERSION, listing.missing, listing.ignored]).encode()
    )
    keys = identities([file for _, file in listing.photos], workspace)
    for (example, _), example.key in zip(listing.photos, keys, strict=True):
        facts = [example.path, example.label, example.split, example.group, example.key]
        digest.update(json.dumps(facts).encode())
    return listing.table + digest.hexdigest()


def decode(file: File, form: Form, identity: str | None = None) -> decoding.Decoded | str:
    """The pixels, or the reason that there are none."""
    check_image_size(file.name, file.size)
    try:
        content = file.read()
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
    is_digest = identity and ":" not in identity
    if is_digest and hashlib.sha256(content).hexdigest() != identity:
        raise _changed(file.name)
    try:
        with _DECODERS:
            return decoding.decode(content, *form)
    except decoding.TooLargeError as error:
        raise InputError(f"{file.name}: {error}. Scale it down, or remove it.") from None
    except decoding.UnreadableError as error:
        return str(error)


@contextmanager
def collected(
    listing: Listing, form: Form, workspace: Workspace, *, fresh: bool = False
) -> Iterator[Collection]:
    """`fresh` decodes even what the cache has."""
    signature = sign(listing, workspace)
    name = "{}x{}x{}-{}-{}".format(*form.shape, form.resize, decoding.VERSION)
    with open_cache(workspace.state("decoded") / name) as cache:
        files = {example.key: (example.path, file) for example, file in listing.photos}
        found = ((key, None if fresh else cache.get(f"content {key}")) for key in files)
        contents = {key: content.decode() for key, content in found if content}

        def named(key: str) -> File:
            return replace(files[key][1], name=files[key][0])

        new = {key: named(key) for key in files if key not in contents}
        reasons = _decode_into(cache, contents, new, form)
        for example in listing.examples:
            example.content = contents.get(example.key, "")

        def pixels(example: Example) -> NDArray[np.uint8]:
            """They are checked only now, so that a large cache is read once."""
            if (stored := cache.get(example.key)) is not None:
                return np.frombuffer(stored, np.uint8).reshape(form.shape)
            outcome = decode(named(example.key), form, example.key)
            if isinstance(outcome, str) or outcome.content != example.content:
                raise _changed(example.path)
            cache[example.key] = outcome.pixels.tobytes()
            return outcome.pixels

        examples = listing.examples
        unreadable = [Skipped(e.path, reasons[e.key]) for e in examples if e.key in reasons]
        yield Collection(
            form.shape,
            [example for example in examples if example.key not in reasons],
            pixels,
            signature,
            sorted(unreadable + listing.missing + listing.ignored),
            listing.warnings,
            len(new) - len(reasons),
        )


def _changed(name: str) -> TransientError:
    return TransientError(f"{name} changed while it was being read. Try again.")


def _decode_into(
    cache: Cache, contents: dict[str, str], files: dict[str, File], form: Form
) -> dict[str, str]:
    """Returns the reason for each that failed. Those are tried again next time."""
    reasons, shown = {}, time.monotonic()
    threads = threads_for(list(files.values()))
    outcomes = prefetched(lambda key: decode(files[key], form, key), files, 32, threads)
    for done, (key, outcome) in enumerate(zip(files, outcomes, strict=True), 1):
        if isinstance(outcome, str):
            reasons[key] = outcome
        elif key.startswith(UNREADABLE):
            raise _changed(files[key].name)
        else:
            cache[key] = outcome.pixels.tobytes()
            cache[f"content {key}"] = outcome.content.encode()
            contents[key] = outcome.content
        if done == len(files) or time.monotonic() - shown > 2:
            shown = time.monotonic()
            progress.report("decode", done, len(files), f"{done:,} of {len(files):,} new photos")
    cache.flush()
    return reasons
