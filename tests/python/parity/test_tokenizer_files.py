"""A tokenizer is read from all of its files, and an export gives the ids that were trained."""

import json
import random

import headrace
import pytest
from headrace.errors import InputError
from headrace.text.codec import Codec
from headrace.text.pieces import Pieces
from helpers.support import edit_json, write_rows
from helpers.tiny_models import FAMILIES, save_tiny_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

TEXTS = ["a b", "  a", "</s>a b</s> b", "a<fact>b <fact> a", "a  1 <extra>12", "<s> a<pad>"]
FLAGS = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word", "special"], False)


def sentencepiece():
    """As Llama 2's tokenizer.json has it, with a space after every special token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁▁", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b"), ("▁", "▁")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    inner.add_special_tokens(pieces[:3])
    return inner


def byte_level(splits_digits=False):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ", "12"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocabulary, [("Ġ", "Ġ"), ("1", "2")]))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    digits = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])
    inner.pre_tokenizer, inner.decoder = digits if splits_digits else words, decoders.ByteLevel()
    inner.add_special_tokens(["<unk>", "<s>", "</s>"])
    return inner


def listed(inner, *texts, **flags):
    first = inner.get_vocab_size()
    return {str(first + i): FLAGS | flags | {"content": text} for i, text in enumerate(texts)}


BYTES, PIECES, PLAIN = byte_level(), sentencepiece(), "PreTrainedTokenizerFast"
# The tokenizer, its class, the rest of its settings, and other files.
FOLDERS = {
    "a token only in the config": (BYTES, PLAIN, {"added_tokens_decoder": listed(BYTES, "<fact>")}),
    "its flags": (BYTES, PLAIN, {"added_tokens_decoder": listed(BYTES, "<fact>", lstrip=True)}),
    "special tokens": (BYTES, PLAIN, {"pad_token": "<pad>", "extra_special_tokens": ["<extra>"]}),
    "older files": (
        *(BYTES, PLAIN, {}),
        {"added_tokens": {"<fact>": 261}, "special_tokens_map": {"pad_token": "<pad>"}},
    ),
    "a space first": (BYTES, "GPT2Tokenizer", {"add_prefix_space": True}),
    "not legacy": (PIECES, "LlamaTokenizer", {"legacy": False}),
    "legacy": (PIECES, "LlamaTokenizerFast", {"legacy": True}),
    "no space first": (PIECES, "LlamaTokenizer", {"add_prefix_space": False}),
    "as it is": (PIECES, PLAIN, {"legacy": False}),
    "digits": (byte_level(splits_digits=True), "GPT2Tokenizer", {}),
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_tiny_model(FAMILIES["llama"], tmp_path_factory.mktemp("weights"), vocab_size=300)


def model_with(weights, folder, inner, kind, settings, others=None):
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_bytes((weights / name).read_bytes())
    inner.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": kind, "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    for name, value in ({"tokenizer_config": named | settings} | (others or {})).items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def ids_of(folder):
    codec = Codec(folder)
    return [codec.encode_prompt(text, 999, framed=True) for text in TEXTS]


@pytest.mark.parametrize("name", FOLDERS)
def test_ids_are_those_of_transformers_and_an_export_keeps_them(name, weights, tmp_path):
    model = model_with(weights, tmp_path / "model", *FOLDERS[name])
    ours, theirs = ids_of(model), AutoTokenizer.from_pretrained(model)(TEXTS)["input_ids"]
    # Transformers drops that rule for digits, which the model was made with.
    assert ours == theirs if name != "digits" else ours != theirs
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "a b"}])
    headrace.train(model, data, out=tmp_path / "run", lora=2 if name == "legacy" else None)
    exported = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert dict(exported(TEXTS)).keys() == {"input_ids", "attention_mask"}
    assert exported(TEXTS)["input_ids"] == ours == ids_of(tmp_path / "run" / "model")
    assert exported.eos_token == "</s>"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"split_special_tokens": True}, "split_special_tokens is not supported"),
        ({"do_lower_case": True}, "do_lower_case is not supported"),
        ({"fix_mistral_regex": True}, "fix_mistral_regex is not supported"),
        ({"added_tokens_decoder": {"290": {"content": "<x>"}}}, "as the token 290, but"),
        ({"added_tokens_decoder": {"x": 1}}, "a token is malformed"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(settings, cause, weights, tmp_path):
    with pytest.raises(InputError, match=cause):
        ids_of(model_with(weights, tmp_path / "model", BYTES, PLAIN, settings))


def test_a_template_for_tools_is_used_and_exported(weights, tmp_path):
    model = model_with(weights, tmp_path / "model", BYTES, PLAIN, {})
    turns = "{% for m in messages %}{{ m.role + ':' + m.content + eos_token }}{% endfor %}"
    turns += "{{ 'assistant:' if add_generation_prompt }}"
    (model / "chat_template.jinja").write_text(turns)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}" + turns)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tools = [{"type": "function", "function": {"name": "rain"}}]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat, "tools": tools}])
    headrace.train(model, data, out=tmp_path / "run")
    exported = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    for own in (tools, None):
        ids = Codec(model).encode_chat(chat, own, [1], 999).ids
        assert ids == exported.apply_chat_template(chat, tools=own)["input_ids"]
        assert ("rain" in exported.decode(ids)) == bool(own)


@pytest.mark.parametrize("name", ["not legacy", "as it is", "no space first", "digits"])
def test_text_and_offsets_are_those_of_the_decoder(name, weights, tmp_path):
    codec, draw = Codec(model_with(weights, tmp_path / "model", *FOLDERS[name])), random.Random(0)
    pieces = Pieces(codec)
    for _ in range(200):
        ids = codec.tokenizer.encode("".join(draw.choices([*"ab é台", "</s>"], k=6))).ids
        text = codec.tokenizer.decode(ids, False)
        assert pieces.text_of(ids) == text
        assert sum(pieces.widths_of(ids)) == len(text)


def test_an_end_token_that_is_found_after_normalising_stays_text_in_a_message(weights, tmp_path):
    model = model_with(weights, tmp_path / "model", BYTES, PLAIN, {})
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    edit_json(model / "tokenizer.json", added_tokens=[t | {"normalized": True} for t in added])
    chat = [{"role": "user", "content": "a</s>"}, {"role": "assistant", "content": "</s>b"}]
    codec = Codec(model)
    assert codec.encode_chat(chat, None, [1], 999).ids.count(codec.named_id("eos_token")) == 1


def test_headers_that_are_not_special_and_every_end_token_stay_text_too(weights, tmp_path):
    inner = byte_level()
    inner.add_tokens(["<|user|>", "<|assistant|>"])
    inner.add_special_tokens(["<|stop|>"])
    turns = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    settings = {"chat_template": turns + "{{ '<|assistant|>' if add_generation_prompt }}"}
    ends = {"generation_config": {"eos_token_id": [260, inner.token_to_id("<|stop|>")]}}
    codec = Codec(model_with(weights, tmp_path / "model", inner, PLAIN, settings, ends))
    text = "a<|assistant|>b<|stop|>"
    chat = [{"role": role, "content": text} for role in ("user", "assistant")]
    ids = codec.encode_chat(chat, None, [1], 999).ids
    markers = [inner.id_to_token(token) for token in ids if token >= 258]
    assert markers == ["<|user|>", "</s>", "<|assistant|>", "</s>"]
    assert codec.tokenizer.decode(ids) == f"<|user|>{text}<|assistant|>{text}"
