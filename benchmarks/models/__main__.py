"""One training step of timm's and transformers' families on JAX and TensorFlow, against PyTorch's.

It fails if a model is neither right nor refused, or if fewer than 90% are right.
"""

import argparse
import gc
import json
import os
import re
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.models import comparison
from meshrun.engines.variables import variables
from meshrun.errors import InputError
from meshrun.models.torch.graph.stored import ModuleFile
from meshrun.training.imports import refuse_others

ENGINES = ("jax", "tensorflow")
TARGET = 0.9
_TOGETHER = 8  # models in one process of an engine, which keeps much of what it has compiled


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-models ARGS=", description=__doc__)
    parser.add_argument("--timm", type=int, default=60, help="how many of its families")
    parser.add_argument("--transformers", type=int, default=15, help="how many of its families")
    parser.add_argument("--text", type=int, default=99, help="how many of its models of text")
    parser.add_argument("--only", default="", help="a regular expression of LIBRARY-FAMILY")
    parser.add_argument("--folder", type=Path, help="keep results here, and go on from them")
    return parser.parse_args()


def _chosen(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    from benchmarks.models import families, text_families

    members = [families.Member(0, "text", name, "") for name in text_families.names()]
    if options.timm or options.transformers:  # finding their smallest members takes minutes
        if not (file := folder / "members.json").exists():
            file.write_text(json.dumps(sorted([*families.of_timm(), *families.of_transformers()])))
        members += json.loads(file.read_text())
    seen, chosen = Counter[str](), {}
    for member in map(families.Member._make, members):
        seen[member.library] += 1
        label = f"{member.library}-{member.family}"
        if seen[member.library] <= getattr(options, member.library):
            chosen[label] = member
    return {label: member for label, member in chosen.items() if re.search(options.only, label)}


def _refusal(member: Any, file: Path, seed: int = 0) -> str | None:
    """Trace it into `file`, with the batch of this seed, unless that has been done."""
    from benchmarks.models import families, reference, text_families

    if not file.exists():
        draft = file.with_suffix(".draft")
        try:
            if member.library == "text":
                of_text, task = text_families.built(member.family)
                reference.without_blind_spots(of_text, [task.context])
                reference.write_text(of_text, task, draft, seed)
            else:
                wrapper = families.built(member)
                reference.without_blind_spots(wrapper, families.SHAPE)
                reference.write(wrapper, families.SHAPE, draft, seed)
        except InputError as error:
            return str(error)
        draft.rename(file)
    lacking: str | None = ModuleFile(file).description["only_in_pytorch"]
    return lacking


def _verdict(file: Path, engine: str) -> dict[str, Any]:
    try:
        errors = comparison.errors(file, engine)
    except RuntimeError as error:
        return {"verdict": "FAILS", "reason": str(error)[-500:]}
    finally:
        file.with_suffix(f".{engine}.npz").unlink()
    worst = max(errors, key=lambda name: errors[name].share)
    verdict: dict[str, Any] = {"verdict": "agrees", "share": errors[worst].share}
    if errors[worst].share > 1:
        verdict |= {"verdict": "DIFFERS", "reason": f"{worst}: {errors[worst]}"}
    for kind in comparison.KINDS:
        if of_kind := [error for name, error in errors.items() if name.startswith(kind)]:
            verdict[kind] = [max(each) for each in zip(*of_kind, strict=True)]
            if statistics.median(error.allowed for error in of_kind) >= 1:
                reason = f"PyTorch's own rounding is so large that a {kind} of 0 would pass"
                verdict |= {"verdict": "UNCHECKED", "reason": reason}
    return verdict


def _on_other_batches(
    member: Any, file: Path, engine: str, first: dict[str, Any]
) -> dict[str, Any]:
    """Rounding may put one value on the other side of a ReLU, which changes every gradient before
    it. That depends on the batch, whereas a wrong operation is wrong on the next two as well."""
    for seed in (1, 2):
        _refusal(member, other := file.with_stem(f"{file.stem}-{seed}"), seed)
        comparison.replay(engine, [other])
        if (verdict := _verdict(other, engine))["verdict"] != "agrees":
            return first
    return verdict | {"reason": f"on two more batches; on the first, {first['reason']}"}


def _compare(members: dict[str, Any], folder: Path) -> None:
    refusals = {x: _refusal(member, folder / f"{x}.npz") for x, member in members.items()}
    for engine in ENGINES:
        left = [label for label in members if not (folder / f"{label}.{engine}.json").exists()]
        if files := [folder / f"{label}.npz" for label in left if not refusals[label]]:
            comparison.replay(engine, files)
        for label in left:
            file = folder / f"{label}.npz"
            verdict: dict[str, Any] = {"verdict": "refused", "reason": refusals[label]}
            verdict = verdict if refusals[label] else _verdict(file, engine)
            if verdict["verdict"] == "DIFFERS":
                verdict = _on_other_batches(members[label], file, engine, verdict)
            (folder / f"{label}.{engine}.json").write_text(json.dumps(verdict))
            figures = (
                f"{kind} {verdict[kind][0]:.0e} (PyTorch {verdict[kind][1]:.0e})"
                for kind in comparison.KINDS
                if kind in verdict
            )
            words = label, members[label].name, engine, verdict["verdict"], *figures
            print(*words, verdict.get("reason", ""), flush=True)


def _summary(members: dict[str, Any], folder: Path) -> bool:
    is_met = True
    for engine in ENGINES:
        verdicts = {x: json.loads((folder / f"{x}.{engine}.json").read_text()) for x in members}
        for library in sorted({member.library for member in members.values()}):
            counts = Counter(v["verdict"] for x, v in verdicts.items() if x.startswith(library))
            print(f"{engine}, {library}: {dict(counts)}")
            is_met &= counts["agrees"] + counts["refused"] == counts.total()
            is_met &= counts["agrees"] >= TARGET * counts.total()
        for kind in comparison.KINDS:
            pairs = [verdict[kind] for verdict in verdicts.values() if kind in verdict]
            for who, figures in zip((engine, "PyTorch"), zip(*pairs, strict=True), strict=False):
                median = statistics.median(figures)
                print(f"  a model's worst {kind}, {who}: {median:.1e}, at most {max(figures):.1e}")
        for label, verdict in verdicts.items():
            if "reason" in verdict:
                print(f"  {label} {verdict['verdict']}: {verdict['reason']}")
    return is_met


def main() -> None:
    os.environ.update(variables("torch", "cpu", 1), USE_TORCH_XLA="0", HF_HUB_OFFLINE="1")
    refuse_others("torch", runs_own_code=True)
    gc.set_threshold(200_000)  # tracing makes many objects that live long
    options = _options()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.folder or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        members = _chosen(options, folder)
        left = [x for x in members if not (folder / f"{x}.{ENGINES[-1]}.json").exists()]
        for start in range(0, len(left), _TOGETHER):
            _compare({label: members[label] for label in left[start : start + _TOGETHER]}, folder)
            for file in Path(scratch).glob("*.npz"):
                file.unlink()
        sys.exit(0 if members and _summary(members, folder) else 1)


if __name__ == "__main__":
    main()
