"""`headrace.LLM`, `generate` and `chat`, against Transformers."""

import collections
import json
import math
import re
import subprocess

import headrace
import pytest
import torch
from helpers import reference
from helpers.greedy import GREEDY, assert_greedy, random_prompts
from helpers.support import VOCABULARY, command, edit_json, run_cli, run_json, smallest_budget
from helpers.tiny_models import FAMILIES, save_tiny_model
from transformers import AutoTokenizer, GenerationConfig
from transformers.generation import logits_process


@pytest.mark.any_device
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_generates_as_transformers_does(name, tmp_path):
    folder = save_tiny_model(FAMILIES[name], tmp_path / "model")
    model, prompts = reference.load(folder), random_prompts(70, 1, 64, 33)
    options = {"precision": "fp32", "kv_dir": tmp_path / "kv", "kv_load": "always"}
    with headrace.LLM(folder, micro_batch_tokens=40, **options) as llm:
        assert not llm.plan["warnings"]
        cold = llm.generate(prompts, max_tokens=12, **GREEDY)
    with headrace.LLM(folder, **options) as llm:
        restored = [llm.generate(prompt, max_tokens=12, **GREEDY)[0] for prompt in prompts]
    # A recurrent state cannot go back into a block.
    cached = [64, 0, 32, 0] if llm.plan["state_bytes"] else [64, 0, 63, 32]
    assert [answer.cached_tokens for answer in restored] == cached
    for prompt, answer in zip(prompts * 2, cold + restored, strict=True):
        assert_greedy(model, prompt, answer)


def test_the_small_model_answers_as_transformers_does_from_every_place(small_model, tmp_path):
    model, tokenizer = reference.load(small_model), AutoTokenizer.from_pretrained(small_model)
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "你好 🌊 " * 9)]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for chat in chats
    ]
    options = {"precision": "fp32", "kv_dir": tmp_path, "kv_load": "always"}
    with headrace.LLM(small_model, **options) as llm:
        answers = llm.chat_many(chats, max_tokens=16, logprobs=3)
        assert llm.chat(chats[1], max_tokens=16, logprobs=3).logprobs == answers[1].logprobs
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer, tolerance=1e-3)
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
        assert answer.prompt_tokens == len(prompt)
    assert answers[0].finish_reason == "stop"

    # Half of the weights cross a link in each step, and the blocks come up through both tiers.
    small = {"device": "simulated", "vram": "320MiB", "max_length": 128, "kv_tokens": 128}
    with headrace.LLM(small_model, max_sequences=2, **options, **small) as llm:
        assert llm.plan["placement"]["weights"]["ram_bytes"] > 2**27
        for _ in range(2):
            again = llm.chat(chats[1], max_tokens=2, logprobs=3)
            assert again.logprobs == answers[1].logprobs[:2]
            llm.generate(list(range(126)), max_tokens=1)
        tiers = llm.statistics()["cache"]["tiers"]
    assert tiers["disk"]["loaded_bytes"] > 0
    assert tiers["ram"]["loaded_bytes"] > 0


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_the_smallest_budget_streams_the_same_answer_and_holds(small_model, precision):
    words = ["generate", small_model, "Name a river.", "--max-tokens", 4, "--precision", precision]
    least = smallest_budget(*words)
    answer = run_json(*words, "--ram", f"{least}MiB")
    assert answer["token_ids"] == run_json(*words)["token_ids"]
    assert answer["peak_ram_bytes"] <= least * 2**20 < 420 * 2**20


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.5, "top_p": 0.6},
        {"temperature": 2, "top_k": 9, "top_p": 0.7},
        {"temperature": 0.8, "min_p": 0.3, "repetition_penalty": 3.0},
    ],
)
def test_draws_follow_the_distribution_of_transformers(tiny, settings):
    prompt = torch.arange(0, VOCABULARY, 2).unsqueeze(0)
    with torch.no_grad():
        logits = reference.load(tiny)(prompt).logits[:, -1]
    for name, processor in (
        ("repetition_penalty", logits_process.RepetitionPenaltyLogitsProcessor),
        ("temperature", lambda value: logits_process.TemperatureLogitsWarper(float(value))),
        ("top_k", logits_process.TopKLogitsWarper),
        ("top_p", logits_process.TopPLogitsWarper),
        ("min_p", logits_process.MinPLogitsWarper),
    ):
        logits = processor(settings[name])(prompt, logits) if name in settings else logits
    with headrace.LLM(tiny, precision="fp32") as llm:
        draws = [llm.generate(prompt, max_tokens=1, n=128, seed=s, **settings) for s in range(20)]
        assert (
            draws[0][5].token_ids
            == llm.generate(prompt, max_tokens=1, n=6, seed=0, **settings)[5].token_ids
        )
    counts = collections.Counter(answer.token_ids[0] for each in draws for answer in each)
    for token, mean in enumerate((2560 * logits[0].softmax(0)).tolist()):
        assert abs(counts[token] - mean) <= 4.5 * math.sqrt(mean) + (mean > 0), token


def test_penalties_and_bias_change_the_logits_as_openai_defines(tiny):
    model, [prompt] = reference.load(tiny), random_prompts(9)
    bias = {5: 6.0, 6: 5.0}
    with headrace.LLM(tiny, precision="fp32") as llm:
        penalties = {"presence_penalty": 1.5, "frequency_penalty": 0.4}
        [answer] = llm.generate(prompt, max_tokens=40, logit_bias=bias, **penalties, **GREEDY)
    with torch.no_grad():
        rows = model(torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 : -1]
    counts = torch.zeros(VOCABULARY)
    for row, token in zip(rows, answer.token_ids, strict=True):
        row[list(bias)] += torch.tensor(list(bias.values()))
        assert (row - 0.4 * counts - 1.5 * (counts > 0)).argmax() == token
        counts[token] += 1
    assert 2 < counts[5] < 30


def test_echo_scores_the_prompt_even_when_it_is_cached(tiny):
    [prompt] = random_prompts(150)
    with torch.no_grad():
        rows = reference.load(tiny)(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    with headrace.LLM(tiny, precision="fp32") as llm:
        llm.generate(prompt, max_tokens=1)
        [answer] = llm.generate(prompt, max_tokens=0, echo=True, logprobs=0)
    first, *rest = [token.logprob for token in answer.logprobs]
    assert (first, answer.token_ids, answer.finish_reason) == (None, [], "length")
    assert rest == pytest.approx(rows[range(149), prompt[1:]].tolist(), abs=2e-4)


def test_defaults_and_end_tokens_come_from_the_generation_config(tiny):
    [prompt] = random_prompts(9)
    with headrace.LLM(tiny) as llm:
        ids = llm.generate(prompt, max_tokens=9, repetition_penalty=9)[0].token_ids
    sampled = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0}
    GenerationConfig(eos_token_id=[ids[4], 2], max_new_tokens=7, **sampled).save_pretrained(tiny)
    with headrace.LLM(tiny) as llm:
        [ended], [cut] = llm.generate(prompt), llm.generate(prompt, ignore_eos=True)
        assert llm.generate(prompt, top_k=0, seed=1)[0].token_ids != ended.token_ids
    assert (ended.token_ids, ended.finish_reason) == (ids[:5], "stop")
    assert (cut.token_ids, cut.finish_reason) == (ids[:7], "length")


def test_suppressed_tokens_and_a_lone_temperature_are_as_in_transformers(tiny):
    [prompt] = random_prompts(9)

    def theirs():
        ids = reference.load(tiny).generate(torch.tensor([prompt]), max_new_tokens=8)
        return ids[0, len(prompt) :].tolist()

    free = theirs()
    edit_json(tiny / "generation_config.json", suppress_tokens=[*free[:3], 10**6], temperature=9.0)
    with headrace.LLM(tiny, precision="fp32", max_tokens=8) as llm:
        assert llm.generate(prompt)[0].token_ids == theirs() != free
        assert llm.generate(prompt, suppress_tokens=[])[0].token_ids == free
        # A filter asks for a draw, at the file's temperature.
        [drawn], [hot] = (llm.generate(prompt, top_k=9, seed=0, temperature=t) for t in (None, 9))
        assert drawn.token_ids == hot.token_ids != theirs()
    with pytest.raises(headrace.InputError, match="--top-p needs a draw"):
        headrace.LLM(tiny, temperature=0, top_p=0.9)


def test_a_key_that_cannot_be_honoured_refuses_only_what_it_would_change(tiny):
    stated = {"do_sample": True, "top_p": 7, "typical_p": 0.5, "num_beams": 4, "min_length": 0}
    edit_json(tiny / "generation_config.json", max_new_tokens=1, **stated)
    with headrace.LLM(tiny) as llm:
        given = {}
        for key, neutral in (("typical_p", 1), ("num_beams", 1), ("top_p", 0.5)):
            with pytest.raises(headrace.InputError, match=rf"generation_config\.json: {key}"):
                llm.generate([5], **given)
            given[key] = neutral
        for own in (given, {"temperature": 0, "num_beams": 1}):
            assert len(llm.generate([5], **own)[0].token_ids) == 1
    with headrace.LLM(tiny, no_generation_config=True) as llm:
        assert len(llm.generate([5] * 250, ignore_eos=True)[0].token_ids) == 6


def test_bad_input_is_one_message_and_leaves_the_model_usable(tiny):
    with headrace.LLM(tiny) as llm:
        for prompts, settings, cause in [
            ("text", {}, "no tokenizer.json"),
            ([[1], []], {}, "the prompt is empty"),
            ([1, 211], {}, "token 211 is outside"),
            ([1] * 256, {}, "maximum context length is 256"),
            ([1], {"max_token": 5}, "Try max_tokens"),
            ([1], {"temperature": math.nan}, "temperature: "),
            (7, {}, "prompts: "),
        ]:
            with pytest.raises(headrace.InputError, match=cause):
                llm.generate(prompts, **settings)
        assert len(llm.generate([1] * 250, ignore_eos=True)[0].token_ids) == 6
    with pytest.raises(headrace.Error, match="closed"):
        llm.generate([1])
    for options, cause in [
        ({"max_length": 999}, "context of 256"),
        ({"kv_size": "1g"}, "kv-dir"),
        ({"lr": 1}, "not an option"),
    ]:
        with pytest.raises(headrace.InputError, match=cause):
            headrace.LLM(tiny, **options)


def test_the_commands_print_an_answer_and_chat_remembers(small_model):
    pattern = r"(Yes|No), the sky is (blue|green)\."
    result = run_cli("generate", small_model, "-", "--regex", pattern, input="Is the sky blue?")
    assert re.fullmatch(pattern + "\n", result.stdout), result.stderr
    words = command("chat", small_model, "--json", "--max-tokens", 8)
    lines = "\ufeffHello\r\n\r\nAgain\r\n/clear\r\nHello\r\n".encode()
    output = subprocess.run(words, input=lines, capture_output=True, check=True).stdout
    first, second, third = map(json.loads, output.splitlines())
    assert second["prompt_tokens"] > first["prompt_tokens"] + 8
    assert second["cached_tokens"] >= 32
    assert third["text"] == first["text"] != ""


def test_plan_says_where_a_large_model_would_live(shared):
    config = shared / "configs" / "qwen2.5_72b.json"
    plan = run_json("plan", config, "--task", "serve", "--hardware", "rtx4090", "--ram", "48GiB")
    weights = plan["placement"]["weights"]
    assert plan["limited_by"] == "disk"
    assert plan["ram_bytes"] <= 48 * 2**30
    assert min(weights["vram_bytes"], weights["ram_bytes"]) > 12 * 2**30
    held = weights["vram_bytes"] + weights["ram_bytes"] + plan["streamed_in_place_bytes"]
    assert held == pytest.approx(2 * plan["parameters"], rel=1e-3)
