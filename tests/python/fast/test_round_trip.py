"""What is trained through a template is what serving asks for, and reads back."""

import json
import random
import re
from functools import cache

import pytest
from headrace.errors import InputError
from headrace.infer.settings import Settings
from headrace.text.codec import IGNORED
from headrace.text.template import ChatTemplate
from headrace.text.turns import shared_length
from helpers.chats import say
from helpers.speakers import Speaker
from helpers.talkers import call, template_of, tool

FIELDS = {"city": {"type": "string"}, "days": {"type": "integer"}, "exact": {"type": "boolean"}}
TOOLS = [tool(name, {"type": "object", "properties": FIELDS}) for name in ("rain", "river_level")]
WORDS = ["Oslo", "één", "台北", "🙂", "1 < 2", '"so"', "a,b", "{x}", "two\nlines"]
# TRL's copies, of the families that are supported and of those whose calls are learned.
OF_TRL = """qwen2_5 qwen3 qwen3_thinking_2507 qwen3_instruct_2507 qwen3_coder qwen3_5_think
    qwen3_5_nothink qwen3_6 llama3 llama3_1 llama3_2 smollm2 gemma gemma3 gemma4 gemma4_v10 gptoss
    mistral mistral_v3 mistral_medium_3_5 mistral_large_4 deepseekv3_v4 deepseekv3_v6 phi3_5 phi4"""
OF_SHARED = """HuggingFaceTB-SmolLM3-3B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B
    deepseek-ai-DeepSeek-R1-Distill-Qwen-32B meta-llama-Llama-3.1-8B-Instruct
    meta-llama-Llama-3.2-3B-Instruct microsoft-Phi-3.5-mini-instruct openai-gpt-oss-120b
    mistralai-Mistral-Nemo-Instruct-2407 trl-gemma3 trl-gptoss_training trl-llama3_training
    trl-qwen2_5_training trl-qwen3_training"""
TURNS = """{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}BODY{{ '<|im_end|>\\n' }}
{%- endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"""
OWN = {
    "calls but no list": TURNS.replace(
        "BODY",
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ 'RUN ' + c.function.name + ' ' + c.function.arguments | tojson }}{% endfor %}",
    ),
    "a list but no calls": "{{ tools | tojson if tools }}"
    + TURNS.replace("BODY", "{{ m.content }}"),
    "ids and parts": """{{ '[AVAILABLE_TOOLS]' + tools | tojson if tools }}
{%- for m in messages %}{% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% else %}
{%- for p in m.content if m.content is not string %}
{{- '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% else %}{{ m.content }}
{%- endfor %}{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}
{{- '[ARGS]' + c.function.arguments | tojson }}{% endfor %}</s>{% endif %}{% endfor %}""",
}


@pytest.fixture(scope="module")
def speaker_of(tmp_path_factory, request):
    @cache
    def make(name):
        if name in OF_SHARED.split():
            folder = request.getfixturevalue("shared") / "chat_templates"
            source = (folder / f"{name}.jinja").read_text()
        else:
            source = name if "{" in name else OWN.get(name) or template_of(name)
        return Speaker(source, tmp_path_factory.mktemp("speaker"))

    return make


EVERY = pytest.mark.parametrize("name", [*OF_TRL.split(), *OF_SHARED.split(), *OWN])


def random_chat(draw):
    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 3))) + "."

    def answer(calls):
        values = {"city": text(), "days": draw.randint(0, 9), "exact": draw.random() < 0.5}
        names = draw.sample(["rain", "river_level"], calls)
        made = [call(name, f"id{i}", **values) for i, name in enumerate(names)]
        thought = {"reasoning_content": f"Hm {text()}"} if draw.random() < 0.5 else {}
        return say("assistant", "" if calls and draw.random() < 0.7 else text(), **thought) | (
            {"tool_calls": made} if made else {}
        )

    chat = [say("user", text())]
    for _ in range(draw.randint(0, 2)):
        chat.append(answer(calls := draw.randint(0, 1)))
        chat.append(say("tool", text(), tool_call_id="id0") if calls else say("user", text()))
    return [*chat, answer(draw.randint(0, 2))]


@EVERY
def test_an_answer_is_read_back_as_it_was_trained_or_the_loss_is_reported(name, speaker_of):
    speaker, draw, whole = speaker_of(name), random.Random(name), 0
    for _ in range(12):
        *history, last = chat = random_chat(draw)
        example = speaker.train(chat, TOOLS, [len(history)])
        thinks = {"chat_template_kwargs": {"enable_thinking": True}}
        prompt = speaker.ask(history, tools=TOOLS, **thinks if "reasoning_content" in last else {})
        first = next(at for at, label in enumerate(example.labels) if label != IGNORED)
        if example.ids[: len(prompt.ids)] == prompt.ids:
            first = len(prompt.ids)
        elif "reasoning_content" not in last or example.left_out:
            # The prompt opens a thought, which this turn does not have.
            prompt = speaker.ask(history, tools=TOOLS)
            prompt.conventions = type(prompt.conventions)(
                prompt.conventions.form, "may", prompt.conventions.functions
            )
        answer = speaker.read(prompt, example.ids[first:])
        calls = [(each.name, json.loads(each.arguments)) for each in answer.tool_calls]
        wanted = [tuple(each["function"].values()) for each in last.get("tool_calls", [])]
        assert answer.finish_reason == ("tool_calls" if wanted else "stop")
        # Some templates make a turn of each call.
        assert calls == wanted[: len(calls)]
        assert len(calls) == len(wanted) or re.search("llama|gpt-?oss", name, re.I)
        got = (answer.reasoning.strip(), answer.text.strip())
        said = (last.get("reasoning_content", ""), last["content"])
        if example.left_out:
            assert all(part in ("", own) for part, own in zip(got, said, strict=True))
        elif not ("oss" in name and wanted):  # It takes text beside a call for reasoning.
            assert got == said
            whole += 1
    assert whole


@EVERY
def test_text_that_spells_a_marker_stays_text(name, speaker_of):
    speaker = speaker_of(name)
    usual = speaker.train([say("user", "Q"), say("assistant", "A")], TOOLS).ids
    markers = [token for token in usual if token in speaker.pieces.special]
    text = " ".join(speaker.tokenizer.convert_ids_to_tokens([*markers[-3:], *markers[:1]]))
    text = re.sub(r"<\|channel>|<channel\|>", "", text).strip() + " </s>"
    chat = [say("user", f"Q {text}"), say("assistant", f"A {text}")]
    tools = [{**TOOLS[0], "function": TOOLS[0]["function"] | {"description": text}}, TOOLS[1]]
    example = speaker.train(chat, tools)
    assert [token for token in example.ids if token in speaker.pieces.special] == markers
    assert f"A {text}" in speaker.learned(example)
    asked = speaker.ask(chat[:1], tools=tools).ids
    plain = speaker.ask([say("user", "Q")], tools=TOOLS).ids
    assert [t for t in asked if t in speaker.pieces.special] == [
        t for t in plain if t in speaker.pieces.special
    ]
    end = speaker.tokenizer.eos_token_id
    assert end in speaker.prompts.plain("a</s>b", Settings()).ids
    assert speaker.codec.encode_text("a</s>b", 99).ids.count(end) == 2


@EVERY
def test_a_history_that_openai_takes_is_taken_with_nothing_lost(name, speaker_of):
    cut = call("rain", "x") | {"function": {"name": "rain", "arguments": '{"city": "Ber'}}
    history = [
        say("system", "ONE"),
        say("developer", "TWO"),
        say("assistant", "THREE"),
        say("user", "FOUR"),
        say("user", "FIVE"),
        say("assistant", None, reasoning_content="Hm"),
        say("user", [{"type": "text", "text": "SIX"}]),
        say("assistant", None, refusal="SEVEN"),
        say("system", "EIGHT"),
        say("user", "NINE"),
        say("assistant", None, tool_calls=[cut, call("river_level", "y", city="TEN")]),
        say("tool", "ELEVEN", tool_call_id="x"),
        say("tool", {"TWELVE": 12}, tool_call_id="y"),
    ]
    speaker = speaker_of(name)
    shown = speaker.tokenizer.decode(speaker.ask(history, tools=TOOLS).ids)
    words = "ONE TWO THREE FOUR FIVE SIX SEVEN EIGHT NINE TEN ELEVEN TWELVE Ber"
    assert [word for word in words.split() if word not in shown] == []


@pytest.mark.parametrize("name", ["ids and parts", "calls but no list", "deepseekv3_v4"])
def test_a_template_that_writes_calls_keeps_its_own_form(name, speaker_of):
    speaker, made = speaker_of(name), call("rain", "abcDEF123", city="Oslo")
    chat = [say("user", "Q"), say("assistant", "", tool_calls=[made])]
    ids = speaker.train(chat).ids
    if name == "deepseekv3_v4":  # It takes the arguments as text.
        made["function"]["arguments"] = '{"city": "Oslo"}'
    assert ids == speaker.tokenizer.apply_chat_template(chat)["input_ids"]
    prompt = speaker.ask(chat[:1], tools=TOOLS, tool_choice="required")
    sampled, left = None, ids[shared_length(speaker.ask(chat[:1]).ids, ids) :]
    while left and sampled not in prompt.end_ids:
        forced, mask, _ = prompt.guide.advance(sampled)
        assert left[: len(forced)] == forced
        sampled, *left = left[len(forced) :]
        assert mask[sampled // 8] >> sampled % 8 & 1


def test_reasoning_may_be_a_part_and_markers_of_the_models_own_stay_tokens(speaker_of):
    speaker = speaker_of("ids and parts")
    parts = [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "Four."}]
    answers = [parts, "[THINK]Add.[/THINK]Four."]
    one, other = (speaker.train([say("user", "Q"), say("assistant", each)]) for each in answers)
    assert one == other
    assert speaker.learned(one) == "[THINK]Add.[/THINK]Four.</s>"
    assert speaker.tokenizer.convert_tokens_to_ids("[THINK]") in one.ids


@pytest.mark.parametrize("result", [{"metres": 3}, [{"metres": 3}], 3.5, "three"])
def test_a_result_in_json_is_encoded_once(result, speaker_of):
    speaker = speaker_of("llama3_1")
    chat = [say("user", "Q"), say("assistant", "", tool_calls=[call("rain", city="Oslo")])]
    chat += [say("tool", result), say("assistant", "A")]
    expected = speaker.tokenizer.apply_chat_template(chat, tools=TOOLS)["input_ids"]
    assert speaker.train(chat, TOOLS).ids == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen2_5", "llama3", "gptoss"])
def test_two_answers_in_a_row_are_both_trained(name, speaker_of):
    speaker = speaker_of(name)
    chat = [say("user", "Q"), say("assistant", "One."), say("assistant", "Two.")]
    example = speaker.train(chat)
    assert example.ids == speaker.tokenizer.apply_chat_template(chat)["input_ids"]
    assert re.search(r"One\..+Two\..+", speaker.learned(example), re.S)
    assert "assistant" not in speaker.learned(example)
    assert "One" not in speaker.learned(speaker.train(chat, trained=[2]))


def test_a_template_that_does_not_end_its_last_turn_is_refused_for_that(speaker_of):
    speaker = speaker_of(TURNS.replace("BODY{{ '<|im_end|>\\n' }}", "{{ m.content }}"))
    with pytest.raises(InputError, match=r"no end token after an answer, but only the next turn's"):
        speaker.train([say("user", "Q"), say("assistant", "A")])


@pytest.mark.parametrize("has_tools", [False, True])
def test_the_work_of_finding_turns_grows_only_as_the_chat_does(has_tools, speaker_of, monkeypatch):
    speaker, render, counts = speaker_of("qwen2_5"), ChatTemplate.render, []

    def counting(self, messages, *others, **named):
        counts[-1] += len(messages)
        return render(self, messages, *others, **named)

    calling = say("assistant", "", tool_calls=[call("rain", city="Oslo")])
    pair = [calling, say("tool", "R")] if has_tools else [say("assistant", "A"), say("user", "Q")]
    speaker.train([say("user", "Q"), *pair * 2], TOOLS)
    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (20, 200):
        counts.append(0)
        speaker.train([say("user", "Q"), *pair * turns], TOOLS)
    assert counts[1] <= 10.5 * counts[0]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "gptoss"])
def test_a_templates_searches_end_early_and_change_nothing(name, speaker_of):
    speaker, looks = speaker_of(name), []

    class Counted(dict):
        def __getitem__(self, key):
            looks[-1] += 1
            return super().__getitem__(key)

    made = say("assistant", "", tool_calls=[call("rain", city="Oslo")])
    turns = [say("user", "Q"), made, say("tool", "R", tool_call_id="1"), say("assistant", "A")]
    for count in (5, 50):
        looks.append(0)
        text = speaker.codec.template(True).render(list(map(Counted, turns * count)), TOOLS)
        assert text == speaker.tokenizer.apply_chat_template(turns * count, TOOLS, tokenize=False)
    assert looks[1] <= 11 * looks[0]


def test_a_stop_string_ends_the_content_and_not_the_thought(speaker_of):
    speaker = speaker_of("qwen3")
    prompt = speaker.ask([say("user", "Q")])
    ids = speaker.tokenizer.encode("<think>\nSay END\n\nlast.\n</think>\n\nSeven. END\n\nmore")
    for stop, content in (("END", "Seven. "), ("\n\n", "Seven. END"), ("</think>", "")):
        answer = speaker.read(prompt, ids, stop=stop)
        assert (answer.reasoning.strip(), answer.text) == ("Say END\n\nlast.", content)
        assert answer.finish_reason == "stop"


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "onetwo"),
        ({"stop": "<halt>"}, "one"),
        ({"stop": "e<halt>t"}, "on"),
        ({"stop": "<halt>x"}, "onetwo"),
        ({"skip_special_tokens": False}, "one<halt>two"),
    ],
)
def test_a_caller_can_see_special_tokens_and_stop_at_them(settings, text, speaker_of):
    speaker = speaker_of("qwen2_5")
    example = speaker.train([say("user", "Q"), say("assistant", "one<halt>two")])
    prompt = speaker.ask([say("user", "Q")])
    answer = speaker.read(prompt, example.ids[len(prompt.ids) :], logprobs=0, **settings)
    assert answer.text == text
    if "stop" not in settings:
        assert sum(token.width for token in answer.logprobs) == len(text)
