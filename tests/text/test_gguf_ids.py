"""A tokenizer built from GGUF metadata gives the ids of the original."""

import json
import os
import random
from pathlib import Path

import pytest
import tokenizers
import transformers
from support.checkpoints import CORPUS
from support.gguf_tokenizers import ggml, metadata_of
from support.sentencepiece_style import save_sentencepiece_style
from support.texts import TEXTS
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import set_split_regex

from oploom.errors import UnsupportedModelError
from oploom.formats.gguf.header import read_header
from oploom.text import Tokenizer
from oploom.text.gguf.byte_level import SCHEMES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LINE = "12345 isn't\n\n  ok"
# The pieces that each original cuts LINE into.
PIECES = {
    "gpt-2 phi-2 mellum granite-docling mpt olmo": "12345| isn|'t|\n\n | ok",
    "smollm starcoder refact codeshell command-r": "1|2|3|4|5| isn|'t|\n\n | ok",
    "falcon": "123|45| isn|'|t|\n\n | ok",
    "falcon3": "1|2|3|4|5| isn|'|t|\n\n | ok",
    "llama-bpe llama3 llama-v3 pixtral lfm2 glm4 chatglm-bpe": "123|45| isn|'t|\n\n| | ok",
    "dbrx smaug-bpe deepseek-v3 joyai-llm": "123|45| isn|'t|\n\n| | ok",
    "qwen2 deepseek-r1-qwen qwen35 stablelm2 tekken": "1|2|3|4|5| isn|'t|\n\n| | ok",
    "gpt-4o llama4": "123|45| isn't|\n\n| | ok",
    "deepseek-llm deepseek-coder": "1|2|3|4|5| isn|'|t|\n|\n| | ok",
    "bloom poro-chat gpt3-finnish": "12345| isn't|\n\n | ok",
    "viking": "1|2|3|4|5| isn't|\n\n | ok",
}


def mixed_texts(count):
    generator = random.Random(0)
    bits = [*"aAsStT'' \n\r\t/.,_(1270²٣éßǅ日の한कि🦙", "e\u0301", "   ", "'ll", *CORPUS[2].split()]
    return TEXTS + ["".join(generator.choices(bits, k=20)) for _ in range(count)]


def load(metadata):
    return Tokenizer.from_gguf(metadata, "model.gguf")


def byte_level(pre, tokens, merges):
    return load(ggml(model="gpt2", pre=pre, tokens=tokens, merges=merges))


@pytest.mark.parametrize("pre", SCHEMES)
def test_each_pre_tokenizer_cuts_where_its_original_does(pre):
    # Every part of the line is a token, so only a cut can end one.
    line = LINE.replace(" ", "Ġ").replace("\n", "Ċ")
    tokens = sorted({line[start:end] for end in range(len(line) + 1) for start in range(end)})
    merges = [f"{token[:cut]} {token[cut:]}" for token in tokens for cut in range(1, len(token))]
    tokenizer = byte_level(pre, tokens, merges)
    [expected] = (pieces for names, pieces in PIECES.items() if pre in names.split())
    assert "|".join(tokenizer.decode([id_]) for id_ in tokenizer.encode(LINE)) == expected


@pytest.mark.parametrize(
    ("pre", "message"), [("new", "is 'new', which"), ("default", "is 'default'"), (None, "is miss")]
)
def test_an_unknown_or_absent_pre_tokenizer_is_named(pre, message):
    with pytest.raises(UnsupportedModelError, match=f"model.gguf, tokenizer.ggml.pre {message}"):
        byte_level(pre, ["a"], [])


@pytest.mark.parametrize(("repo", "pre"), [(SMOLLM2, "smollm"), ("openai-community/gpt2", "gpt-2")])
def test_real_vocabularies(repo, pre):
    # AutoTokenizer would swap SmolLM2's own pre-tokenizer for that of the class that it names.
    original = transformers.PreTrainedTokenizerFast.from_pretrained(repo)
    tokenizer = load(metadata_of(original, pre))
    assert tokenizer.vocab_size == len(original)
    for text in [*mixed_texts(300), f"a{original.eos_token} b"]:
        ids = tokenizer.encode_prompt(text)
        assert ids == original.encode(text)
        assert tokenizer.decode(ids) == original.decode(ids)


@pytest.fixture(scope="module")
def learned():
    """A vocabulary learned with no cuts, so that a cut in the wrong place changes the ids."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    learner.train_from_iterator(mixed_texts(1000), trainer)
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


@pytest.mark.parametrize(
    ("pre", "family"),
    [
        ("gpt-2", "GPT2"),
        ("phi-2", "CodeGen"),
        ("mpt", "GPTNeoX"),
        ("olmo", "GPTNeoX"),
        ("command-r", "Cohere"),
        ("qwen2", "Qwen2"),
        ("qwen35", "Qwen3_5"),
        *((pre, None) for pre in ("llama-bpe", "dbrx", "tekken", "gpt-4o")),
    ],
)
def test_pre_tokenizers_that_transformers_defines(learned, pre, family):
    original = getattr(transformers, f"{family or 'GPT2'}Tokenizer")(**learned)
    if family is None:
        set_split_regex(original, {"pre_tokenizer_type": pre})
        original.backend_tokenizer.model.ignore_merges = pre != "dbrx"
    tokenizer = load(metadata_of(original, pre))
    for text in mixed_texts(300):
        assert tokenizer.encode(text) == original.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(("pre", "ids"), [("llama-bpe", [2]), ("qwen2", [0, 1])])
def test_llama_3_takes_a_whole_word_that_no_merge_makes(pre, ids):
    assert byte_level(pre, ["a", "b", "ab"], []).encode("ab") == ids


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-2")
    save_sentencepiece_style(folder, spaces="normalizer", tokenizer_class="PreTrainedTokenizerFast")
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("order_from", ["scores", "ids", "merges"])
def test_sentencepiece_gives_the_ids_of_llama_2s_kind(llama_2, order_from):
    metadata = metadata_of(llama_2)
    if order_from != "scores":
        metadata |= ggml(scores=[-1000.0] * len(llama_2))
    if order_from == "merges":
        merges = json.loads(llama_2.backend_tokenizer.to_str())["model"]["merges"]
        metadata |= ggml(merges=list(map(" ".join, merges)), scores=None)
    tokenizer = load(metadata)
    for text in [*mixed_texts(200), *CORPUS, "<s>one</s>two"]:
        assert tokenizer.encode(text) == llama_2.encode(text, add_special_tokens=False)
    for text in mixed_texts(200):
        assert tokenizer.decode(tokenizer.encode_prompt(text), skip_special=True) == text


def joined_by_score(text, scores):
    """SentencePiece's definition: keep joining the best pair, the leftmost of equals."""
    pieces = list(text)
    while pairs := [at for at in range(len(pieces) - 1) if pieces[at] + pieces[at + 1] in scores]:
        at = max(pairs, key=lambda at: scores[pieces[at] + pieces[at + 1]])
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return pieces


@pytest.mark.parametrize("seed", range(10))
def test_merges_follow_the_scores(seed):
    generator = random.Random(seed)
    words = {"".join(generator.choices("ab▁", k=generator.randint(2, 5))) for _ in range(60)}
    scores = {piece: -generator.random() for piece in [*"ab▁", *sorted(words)]}
    scores |= {"▁" * length: -1e9 for length in range(1, 7)}  # As in Llama 2 and Mistral.
    tokens = ["<unk>", "<s>", "</s>", *scores]
    tokenizer = load(ggml(model="llama", tokens=tokens, scores=[0, 0, 0, *scores.values()]))
    for _ in range(100):
        text = "".join(generator.choices(["a", "b", " ", "     "], k=12))
        pieces = joined_by_score(f" {text}".replace(" ", "▁"), scores)
        assert [tokens[id_] for id_ in tokenizer.encode(text)] == pieces


@pytest.mark.slow
def test_the_vocabulary_files_of_llama_cpp():
    """Set LLAMA_CPP_MODELS to the `models` folder of a checkout of llama.cpp."""
    if not (folder := os.environ.get("LLAMA_CPP_MODELS")):
        pytest.skip("LLAMA_CPP_MODELS is not set")
    checked = 0
    for path in sorted(Path(folder).glob("ggml-vocab-*.gguf")):
        metadata, inputs = read_header(path).metadata, Path(f"{path}.inp")
        if metadata["tokenizer.ggml.model"] in ("gpt2", "llama") and inputs.exists():
            tokenizer = Tokenizer.from_gguf(metadata, path.name)
            texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
            for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
                assert tokenizer.encode(text) == list(map(int, ids.split())), (path.name, text)
                checked += 1
    assert checked
