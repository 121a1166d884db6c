"""The experiment `tickets` in plain PyTorch and transformers: `torch_tickets SPLITS.json EPOCHS`.

Each batch is padded to its longest text. It prints its accuracies as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL, CONTEXT, BATCH, RATE = "sentence-transformers/all-MiniLM-L6-v2", 64, 32, 3e-4


def main(file: str, epochs: int) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    splits = json.loads(Path(file).read_bytes())  # each has pairs of a text and its class's number
    classes = 1 + max(label for _, label in splits["train"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(MODEL, num_labels=classes)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01, fused=True)
    steps = len(splits["train"]) // BATCH
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, steps * epochs // 10, steps * epochs
    )

    def batch(pairs: list[Any]) -> Any:
        texts, labels = zip(*pairs, strict=True)
        padded = {"padding": True, "truncation": True, "max_length": CONTEXT}
        return {**tokenizer(texts, **padded, return_tensors="pt"), "labels": torch.tensor(labels)}

    def accuracy(pairs: list[Any]) -> float:
        model.eval()
        batches = (batch(pairs[at : at + BATCH]) for at in range(0, len(pairs), BATCH))
        with torch.inference_mode():
            right = sum(int((model(**x).logits.argmax(1) == x["labels"]).sum()) for x in batches)
        return right / len(pairs)

    scores = {}
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(splits["train"])).split(BATCH)[:steps]:
            model(**batch([splits["train"][row] for row in rows])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        scores["validation_accuracy"] = accuracy(splits["validation"])
    model.save_pretrained(Path(file).with_name("script-model"))
    print(json.dumps(scores | {"test_accuracy": accuracy(splits["test"])}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
