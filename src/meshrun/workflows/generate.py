"""`meshrun generate`: continue a text with a causal language model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshrun.config.workspace import Workspace
from meshrun.data.text.tokenizer import Tokenizer
from meshrun.errors import InputError, some
from meshrun.formats.text_task import CAUSAL_LM
from meshrun.models import sampling
from meshrun.progress import log
from meshrun.runs.saved_model import SavedModel, open_saved_model


def generate(
    model: str | Path,
    prompt: str,
    *,
    tokens: int = sampling.TOKENS,
    temperature: float = sampling.TEMPERATURE,
    seed: int = sampling.SEED,
    top_k: int | None = None,
    on_text: Callable[[str], object] | None = None,
    engine: str | None = None,
    python: str | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Any]:
    """Returns what `meshrun generate --json` prints. A `temperature` of 0 is greedy.

    `on_text` gets the pieces of `text` as they come. If it raises, generation ends.
    """
    try:
        sampling.check(tokens, temperature, top_k)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    with open_saved_model(model, workspace) as trained:
        ids = _ids(prompt, trained)
        continuation = sampling.Continuation(trained.encoder.decode, ids)
        pieces, count = list[str](), 0

        def emit(piece: str) -> None:
            pieces.append(piece)
            if piece and on_text:
                on_text(piece)

        def receive(new: list[int]) -> None:
            nonlocal count
            count += len(new)
            emit(continuation.add(new))

        options = {"count": tokens, "temperature": temperature, "seed": seed, "top_k": top_k}
        trained.runner(engine, python).generate(ids, receive, **options)
        emit(continuation.rest())
    return {"text": "".join(pieces), "tokens": count, "ended": count < tokens}


def _ids(prompt: str, trained: SavedModel) -> list[int]:
    if not (task := trained.text) or task.objective != CAUSAL_LM:
        kind = "a classifier. Use `meshrun predict`" if trained.classes else "a masked_lm"
        raise InputError(f"only a causal_lm continues a text, and this model is {kind}.")
    try:
        ids = sampling.prompt_of(trained.encoder.encode(prompt), task.end_id)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if lacking := _lacking(prompt, trained.encoder):
        log.warning("The model's tokenizer has no token for %s of the prompt.", some(lacking, 8))
    if len(ids) > task.context:
        log.warning(
            "The model sees only the last %d of the prompt's %d tokens.", task.context, len(ids)
        )
    return ids


def _lacking(prompt: str, tokenizer: Tokenizer) -> list[str]:
    """The parts that become the unknown token."""
    prompt, library = prompt.encode(errors="replace").decode(), tokenizer.library
    unknown = library.token_to_id(tokenizer.settings.get("unk_token") or "")
    whole = library.encode(prompt, add_special_tokens=False)
    places = zip(whole.ids, whole.offsets, strict=True)
    parts = {prompt[start:stop] for token, (start, stop) in places if token == unknown}
    return sorted(parts)
