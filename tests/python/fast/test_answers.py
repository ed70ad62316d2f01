"""From tokens to text, reasoning and tool calls, with real tokenizers and templates."""

import json
import random

import headrace
import pytest
from headrace.infer.prompts import Prompts
from headrace.infer.settings import ChatFields, checked
from headrace.text.answer import AnswerSplitter
from headrace.text.codec import Codec
from headrace.text.forms import Conventions, Form, form_of
from headrace.text.pieces import Pieces, TextStream
from headrace.text.template import ChatTemplate
from helpers.tiny_models import FAMILIES, save_tiny_model
from tokenizers import Tokenizer, decoders, models, normalizers

TEMPLATES = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "$defs": {"city": {"enum": ["กรุงเทพ", "台北"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]
QUESTION = [{"role": "user", "content": "Is it warm?"}]


def split(text, conventions, seed):
    draw = random.Random(seed)
    splitter = AnswerSplitter(conventions.form, conventions.reasoning, conventions.functions)
    parts = []
    while text:
        size = draw.choice([1, 2, 5, 1000])
        parts.append(splitter.add(text[:size], False))
        text = text[size:]
    parts.append(splitter.add("", True))
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.tool_calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def test_pieces_join_to_what_the_tokenizer_decodes(shared, small_model, tmp_path):
    # Llama 2's kind: pieces with a mark for the space, and bytes for all else.
    vocabulary = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    spelled = Tokenizer(
        models.BPE({p: i for i, p in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True)
    )
    spelled.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    spelled.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    spelled.save(str(tmp_path / "tokenizer.json"))
    texts = [path.read_text()[:1500] for path in (shared / "multilingual").iterdir()]
    for codec in (Codec(small_model), Codec(tmp_path)):
        for text in [*texts, "a 👩‍👩‍👧 \ufffd é"]:
            ids, stream = codec.tokenizer.encode(text).ids, TextStream(Pieces(codec), (), True)
            assert "".join(map(stream.add, ids)) == codec.tokenizer.decode(ids)
    codec = Codec(small_model)
    for seed in range(50):
        ids = random.Random(seed).choices(range(600), k=30)
        assert Pieces(codec).text_of(ids) == codec.tokenizer.decode(ids, False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_are_read_back_as_each_template_writes_them(shared, name):
    source = (shared / "chat_templates" / f"{name}.jinja").read_text()
    template = ChatTemplate(source, name, {"bos_token": "", "eos_token": ""})
    calls = [("weather", {"city": '台北 </tool_call> "}', "metric": True}), ("time", {})]
    calls = calls[: 1 if "Llama" in name else 2]
    listed = [{"id": "a" * 9, "function": {"name": n, "arguments": a}} for n, a in calls]
    answer = {"role": "assistant", "content": "", "tool_calls": listed}
    text = template.render([*QUESTION, answer]).removeprefix(template.render(QUESTION, prompt=True))
    text = text.rstrip().removesuffix("<|im_end|>").removesuffix("<|eot_id|>")
    conventions = Conventions(form_of(source), "may", {"weather": {}, "time": {}})
    for seed in range(20):
        assert split(text, conventions, seed) == ("", "", calls)
        # A list is whole or not at all.
        assert split(text[:-30], conventions, seed)[2] == ([] if "mistral" in name else calls[:-1])
        for plain in ('{"name": "other"}', "1 < 2 [TOOL <tool_c ", "<tool_call> no [TOOL_CALLS]"):
            assert split(plain, conventions, seed) == ("", plain, [])


def test_every_template_shows_the_tools_and_earlier_calls(shared, small_model):
    call = {"id": "a" * 9, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a" * 9, "content": "31 degrees"},
    ]
    tools = [{"function": tool["function"] | {"description": "Sky"}} for tool in TOOLS[:1]]
    for path in (shared / "chat_templates").glob("[!t]*.jinja"):
        chat = checked(ChatFields, {"messages": messages, "tools": tools})
        text, *_ = Prompts(Codec(small_model, path), 49152, []).render(chat)
        assert all(part in text for part in ("Sky", "Oslo", "31 degrees")), path.name


def test_a_grammar_that_cannot_wait_for_reasoning_gives_content(shared, small_model):
    template = shared / "chat_templates" / "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B.jinja"
    with headrace.LLM(small_model, chat_template=template, system="Hi", max_tokens=1) as llm:
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        assert llm.chat(QUESTION, choice=["yes"], **thinking).text == "yes"
        assert len(llm.chat(QUESTION, **thinking).token_ids) == 1


def test_reasoning_is_kept_apart():
    for seed in range(20):
        may = Conventions(Form(), "may")
        assert split("<think>\na < b\n</think>\n\nYes ", may, seed) == ("a < b", "Yes ", [])
        assert split("<think>cut </thi", may, seed) == ("cut </thi", "", [])
        assert split("<thin air", may, seed) == ("", "<thin air", [])
        assert split("so\n</think>No", Conventions(Form(), "begun"), seed) == ("so", "No", [])


@pytest.fixture(scope="module")
def talker(small_model, tmp_path_factory):
    """Random weights under a real tokenizer, which has each family's markers."""
    folder = tmp_path_factory.mktemp("talker")
    tokenizer = Tokenizer.from_file(str(small_model / "tokenizer.json"))
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "<|python_tag|>", "<|eot_id|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    sizes = {"vocab_size": tokenizer.get_vocab_size() + 9, "max_position_embeddings": 2048}
    save_tiny_model(FAMILIES["llama"], folder, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, tokenizer.token_to_id


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_forced_call_fits_its_schema_and_can_be_answered(shared, talker, name):
    template = shared / "chat_templates" / f"{name}.jinja"
    with headrace.LLM(talker[0], chat_template=template, max_sequences=2) as llm:
        named = {"type": "function", "function": {"name": "weather"}}
        usual = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
        answer = llm.chat(QUESTION, tool_choice=named, **usual)
        [call] = answer.tool_calls
        assert (answer.text, answer.finish_reason, call.name) == ("", "tool_calls", "weather")
        assert json.loads(call.arguments).keys() == {"city", "metric"}
        assert llm.statistics()["steps"] < len(answer.token_ids) / 2

        one = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1}
        answers = llm.chat_many([QUESTION], n=12, seed=0, **one, **usual)
        assert {call.name for [call] in (a.tool_calls for a in answers)} == {"weather", "time"}

        function = {"name": call.name, "arguments": call.arguments}
        history = [
            *QUESTION,
            {"role": "assistant", "tool_calls": [{"id": call.id, "function": function}]},
            {"role": "tool", "tool_call_id": call.id, "content": "31"},
        ]
        assert llm.chat(history, max_tokens=1, **usual).prompt_tokens > answer.prompt_tokens


def test_a_grammar_waits_for_the_reasoning_unless_that_is_switched_off(shared, talker):
    folder, id_of = talker
    template = shared / "chat_templates" / "Qwen-Qwen3-0.6B.jinja"
    # Each is taken once, in this order.
    script = {id_of("<think>"): 100, id_of("river"): 90, id_of("</think>"): 80}
    settings = {"logit_bias": script, "repetition_penalty": 100, "choice": ["Yes", "No"]}
    with headrace.LLM(folder, chat_template=template) as llm:
        thought = llm.chat(QUESTION, **settings)
        plain = llm.chat(QUESTION, chat_template_kwargs={"enable_thinking": False}, **settings)
    assert (thought.reasoning, plain.reasoning) == ("river", "")
    assert {thought.text, plain.text} <= {"Yes", "No"}
