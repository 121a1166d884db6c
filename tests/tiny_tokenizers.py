"""Small texts, and tokenizers of the published kinds, which name special tokens differently."""

import json
import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import meshrun

SENTENCES = ["the cat sat on the mat", "a dog and the cat", "that hat"]
_MERGES = [("t", "h"), ("th", "e"), ("a", "t")]


def _bpe(letters, space):
    merges = [*_MERGES, (space, "the"), (space, "a"), (space, space)]
    tokens = [*letters, *map("".join, merges)]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    return Tokenizer(models.BPE(vocabulary, merges, unk_token="?"))


def _saved(library, folder, **files):
    folder.mkdir(exist_ok=True)
    library.save(str(folder / "tokenizer.json"))
    for name, document in files.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return library


def like_bert(folder):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, "the", "cat", *(x + y for x in ("", "##") for y in string.ascii_lowercase)]
    library = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}))
    library.normalizer = normalizers.BertNormalizer()
    library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    library.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    library.add_special_tokens(specials)
    return _saved(library, folder)


def like_gpt2(folder, **config):
    library = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(["<|stop|>"])
    size = library.get_vocab_size()
    config = {"model_type": "gpt2", "vocab_size": size, "eos_token_id": [size - 1]} | config
    return _saved(library, folder, config=config)


def like_llama(folder):
    """It puts a space before a text, and does not split one into words."""
    library = _bpe(f"▁{string.printable}", "▁")
    library.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    library.add_special_tokens(["<s>", "</s>", "<|eot|>"])
    start = [("<s>", library.token_to_id("<s>"))]
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    return _saved(library, folder, special_tokens_map={"eos_token": {"content": "<|eot|>"}})


def prepared(workspace, **keys):
    workspace.params.write_text(json.dumps({"datasets": {"own": keys}}))
    return meshrun.prepare(meshrun.load_dataset("own", workspace))


def with_labels(workspace, texts):
    lines = (json.dumps({"text": text, "kind": "ab"[at % 2]}) for at, text in enumerate(texts))
    (workspace.root / "texts.jsonl").write_text("\n".join(lines))
    return prepared(workspace, source="text", path="texts.jsonl", label_column="kind")
