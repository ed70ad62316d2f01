"""MTP heads against Transformers' logits, and speculation as users meet it."""

import copy
import json
import subprocess
import sys

import headrace
import pytest
import torch
from headrace.infer import loaded
from helpers import reference
from helpers.greedy import GREEDY, random_prompts
from helpers.support import VOCABULARY
from helpers.tiny_models import FAMILIES, save_tiny_model, with_bpe, with_tokenizer
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# As Qwen3.5's files name the parts of Transformers' layer.
QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


@pytest.fixture
def heard(monkeypatch):
    """Every step drafts all that it can. This gets the drafter's tokens and logits."""
    calls, usual = [], loaded.serving_options

    def eager(*arguments):
        options = usual(*arguments)
        options.draft_hooks.is_eager = True
        options.draft_hooks.listener = lambda *call: calls.append(call)
        return options

    monkeypatch.setattr(loaded, "serving_options", eager)
    return calls


def disturbed(module):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(0.1 * torch.randn_like(parameter) + (parameter.dim() == 1) * 0.5)
    return module.eval()


def with_qwen_head(name, folder):
    """Returns the head's logits after some tokens, of which the last few are guesses."""
    model = reference.load(save_tiny_model(FAMILIES[name], folder))
    decoder = model.get_decoder()
    config = copy.deepcopy(decoder.config)
    config.layer_types = ["full_attention"] * len(config.layer_types)
    head = disturbed(MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), 0))
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in head.state_dict().items():
        part, _, rest = key.partition(".")
        tensors[f"mtp.{QWEN_NAMES[part]}.{rest}"] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    @torch.no_grad()
    def logits_after(tokens, guesses):
        ids = torch.tensor([tokens])
        states = decoder(ids[:, : len(tokens) - guesses - 1]).last_hidden_state
        for end in range(len(tokens) - guesses, len(tokens) + 1):
            inputs = decoder.embed_tokens(ids[:, 1:end])
            rope = decoder.rotary_emb(inputs, torch.arange(1, end).expand(3, 1, -1))
            mask = torch.full((1, 1, end - 1, end - 1), -torch.inf).triu(1)
            states = torch.cat([states, head(inputs, states, rope, mask, None, None)[:, -1:]], 1)
        return model.lm_head(states[0, -1])

    return {"speculate": "auto"}, logits_after


def with_assistant(name, folder):
    model = reference.load(save_tiny_model(FAMILIES[name], folder))
    decoder, is_clustered = model.get_decoder(), name == "gemma4-small"
    text = FAMILIES[name].config | {"vocab_size": VOCABULARY, "max_position_embeddings": 256}
    text |= {"hidden_size": 28, "intermediate_size": 45, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "enable_moe_block": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    clusters = next(count for count in range(3, VOCABULARY + 1) if VOCABULARY % count == 0)
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=text | {"use_double_wide_mlp": False},
        backbone_hidden_size=60,
        use_ordered_embeddings=is_clustered,
        num_centroids=clusters,
        centroid_intermediate_top_k=clusters // 2,
    )
    assistant = disturbed(AutoModelForCausalLM.from_config(config))
    if is_clustered:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(VOCABULARY))
    assistant.save_pretrained(folder.with_name("assistant"))

    @torch.no_grad()
    def logits_after(tokens, guesses):
        ids, root = torch.tensor([tokens]), len(tokens) - guesses - 1
        known = decoder(ids[:, :root], return_shared_kv_states=True)
        state, window = known.last_hidden_state[:, -1:], decoder.config.sliding_window
        # What the model's own cache holds of a window before the next token.
        keys = dict(known.shared_kv_states)
        keys["sliding_attention"] = [own[:, :, 1 - window :] for own in keys["sliding_attention"]]
        for at in range(root, len(tokens)):
            inputs = torch.cat([decoder.embed_tokens(ids[:, at : at + 1]), state], -1)
            position = torch.tensor([[root]])
            result = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=keys)
            state = result.last_hidden_state
        logits = result.logits[0, 0]
        return logits.masked_fill((logits == logits.min()) & is_clustered, -torch.inf)

    return {"draft": folder.with_name("assistant")}, logits_after


HEADS = {
    "qwen3.5": with_qwen_head,
    "qwen3.5-moe": with_qwen_head,
    "gemma4-small": with_assistant,
    "gemma4-moe": with_assistant,
}


@pytest.mark.parametrize("name", HEADS)
def test_an_mtp_head_has_the_logits_of_its_reference_and_changes_no_bit(name, heard, tmp_path):
    folder = tmp_path / "model"
    options, logits_after = HEADS[name](name, folder)
    [prompt] = random_prompts(80)
    # With few tokens to choose from, some guesses of a random head hold.
    settings = GREEDY | {"max_tokens": 24, "logit_bias": {"5": 30, "6": 30, "7": 30}}
    with headrace.LLM(folder, precision="fp32", media_ram=0, **options) as llm:
        assert llm.plan["speculation"] == "mtp"
        [answer] = llm.generate(prompt, **settings)
    assert answer.accepted_tokens > 0
    whole, depths = prompt + answer.token_ids, set()
    for tokens, logits in heard[:3] + heard[3 :: len(heard) // 6]:
        roots = [end for end in range(len(tokens), 81, -1) if tokens[:end] == whole[:end]] + [81]
        depth = next(
            len(tokens) - end
            for end in roots
            if torch.allclose(
                torch.tensor(logits), logits_after(tokens, len(tokens) - end), 0, 2e-4
            )
        )
        depths.add(min(depth, 1))
    assert depths == {0, 1}

    prompts, drawn = random_prompts(70, 1, 33), settings | {"temperature": 0.7, "seed": 3}
    answers = []
    for own in (options, {"speculate": "off"}):
        with headrace.LLM(folder, media_ram=0, **own) as llm:
            answers.append([llm.generate(prompts, **each) for each in (settings, drawn)])
    assert answers[0] == answers[1]


def test_a_grammar_and_a_stop_string_end_a_drafted_answer_alike(heard, tmp_path):
    folder = save_tiny_model(FAMILIES["llama"], tmp_path / "model", vocab_size=420)
    with_bpe(folder)
    schema = {"type": "array", "items": {"enum": ["wheel", "race"]}, "minItems": 6, "maxItems": 9}
    asked = [{"regex": "(the (wheel|river), ){12}"}, {"json_schema": schema}]
    asked += [{"regex": "[a-d]{60}", "stop": "abc"}]
    answers = []
    for options in ({"draft": folder}, {"speculate": "self"}, {"speculate": "off"}):
        with headrace.LLM(folder, **options) as llm:
            drawn = {"max_tokens": 90, "temperature": 0.5, "seed": 1, "logprobs": 2}
            answers.append([llm.generate("The race", **drawn, **own)[0] for own in asked])
    assert answers[0] == answers[1] == answers[2]
    assert all(own.accepted_tokens > 0 for own in answers[0] + answers[1])


def test_a_copy_gives_its_memory_to_a_long_context_and_the_budget_holds(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 8}
    sizes |= {"num_key_value_heads": 6, "max_position_embeddings": 4096}
    folder = save_tiny_model(FAMILIES["qwen3"], tmp_path / "model", **sizes | {"head_dim": 128})
    script = """if True:
        import headrace, json, sys
        def run(**options):
            with headrace.LLM(sys.argv[1], max_sequences=1, **options) as llm:
                seen = []
                for length, tokens in ((9, 8), (2100, 2), (9, 60)):
                    ids = [at * at % 97 for at in range(length)]
                    [own] = llm.generate(ids, max_tokens=tokens, ignore_eos=True, logprobs=0)
                    seen.append([[t.logprob for t in own.logprobs], llm.statistics()])
                return llm.plan, seen
        process = headrace.LLM(sys.argv[1], max_length=32, speculate="off", max_sequences=1)
        ram = process.plan["placement"]["process"]["ram_bytes"] + 150 * 2**20
        process.close()
        print(json.dumps([ram, run(ram=ram, speculate="self"), run(speculate="off")]))
    """
    output = subprocess.check_output([sys.executable, "-c", script, folder])
    ram, (plan, seen), (_, plain) = json.loads(output)
    assert plan["kv_tokens_beside_draft"] < 2100 < 4096 <= plan["kv_tokens"]
    assert [figures["has_draft_model"] for _, figures in seen[:2]] == [True, False]
    assert [scores for scores, _ in seen] == [scores for scores, _ in plain]
    assert seen[-1][1]["peak_ram_bytes"] <= ram


def test_a_drafter_that_cannot_work_is_refused(tiny, tmp_path):
    other = save_tiny_model(FAMILIES["gpt2"], tmp_path / "other")
    with_tokenizer(tiny)
    with_bpe(other)
    for cause, options in {
        "has another tokenizer": {"draft": other},
        "--draft: .* no such folder": {"draft": tmp_path / "absent"},
        "no effect with --speculate off": {"draft": tiny, "speculate": "off"},
        "have no MTP head": {"speculate": "mtp"},
        "in the draft model, which is never written": {"draft": other, "kv_dir": other / "kv"},
        "--kv-type bf16 needs": {"kv_type": "bf16", "precision": "fp32"},
    }.items():
        with pytest.raises(headrace.InputError, match=cause):
            headrace.LLM(tiny, **options)


@pytest.mark.parametrize("name", ["llama", "qwen2-windows", "gemma4-small", "gpt-oss"])
def test_an_int8_cache_is_near_and_has_the_same_bits_from_every_tier(name, tmp_path):
    folder, [prompt] = save_tiny_model(FAMILIES[name], tmp_path / "model"), random_prompts(100)

    def run(**options):
        with headrace.LLM(folder, media_ram=0, **options) as llm:
            scored = llm.generate(prompt, max_tokens=0, echo=True, logprobs=0, cache_salt="own")
            scores = torch.tensor([token.logprob for token in scored[0].logprobs[1:]])
            return scores, llm.generate(prompt, max_tokens=4, **GREEDY)[0]

    exact, near = (run(precision="fp32", kv_type=own)[0] for own in (None, "int8"))
    assert 0 < (near - exact).abs().median() < (run()[0] - exact).abs().median() * 2
    lasting = {"kv_dir": tmp_path / "kv", "kv_load": "always"}
    assert run(**lasting)[1].cached_tokens == 0
    first, later = (run(kv_type="int8", **lasting)[1] for _ in range(2))
    assert (first.cached_tokens, later.cached_tokens) == (0, 96)
    assert later.logprobs == first.logprobs
    assert run(kv_type="int8", device="simulated", kv_tokens=128)[1].logprobs == first.logprobs
