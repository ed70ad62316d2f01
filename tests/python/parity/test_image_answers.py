"""Answers about images equal those of Transformers, wherever weights and cached blocks live."""

import headrace
import pytest
import torch
from helpers import reference
from helpers.greedy import GREEDY
from helpers.support import run_json, smallest_budget
from helpers.vision import VISION, asking, inputs_of, picture, processor_of, save_vision_model
from transformers import AutoProcessor

TOKENS = 6


def assert_greedy(model, processor, messages, *answers, tolerance=2e-4):
    inputs = inputs_of(processor, messages)
    count = len(answers[0].token_ids)
    expected = model.generate(
        **inputs,
        max_new_tokens=count,
        eos_token_id=-1,
        pad_token_id=0,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    scores = torch.cat(expected.logits).log_softmax(-1)
    for answer in answers:
        assert answer.prompt_tokens == inputs["input_ids"].shape[1]
        assert answer.token_ids == expected.sequences[0, -count:].tolist()
        top = torch.tensor([[value for _, value in token.top] for token in answer.logprobs])
        torch.testing.assert_close(top, scores.topk(3).values, atol=tolerance, rtol=0)


@pytest.mark.any_device
@pytest.mark.parametrize("name", VISION)
def test_answers_equal_those_of_transformers_cold_restored_and_in_small_steps(
    name, vision_model, tmp_path
):
    """Each image has more tokens than Gemma's window, and lies across the end of a KV block."""
    folder, processor = vision_model(name), processor_of(name)
    model, text = reference.load(folder), "The river turns the wheel, and the wheel the stone."
    first = [asking(text, picture(0), "And this?", picture(1, (31, 80)), text)]
    chats = [first, [asking(picture(2))], [asking(text)]]
    chats.append([*first, {"role": "assistant", "content": "Two."}, asking(picture(3), "Now?")])
    kept, runs = {"kv_dir": tmp_path, "kv_load": "always"}, []
    for options in ({"micro_batch_tokens": 11}, kept, kept | {"max_sequences": 1}):
        with headrace.LLM(folder, precision="fp32", **options) as llm:
            runs.append(llm.chat_many(chats, max_tokens=TOKENS, **GREEDY))
    assert [answers[0].cached_tokens > 32 for answers in runs] == [False, False, True]
    for chat, *answers in zip(chats, *runs, strict=True):
        assert_greedy(model, processor, chat, *answers)


@pytest.mark.parametrize("name", ["smolvlm", "gemma4-large", "qwen3.5"])
def test_only_questions_on_the_same_image_share_its_blocks(name, vision_model):
    other = picture()
    other.putpixel((3, 3), (1, 2, 3))
    text = "The river turns the wheel. " * 4
    with headrace.LLM(vision_model(name), precision="fp32") as llm:
        cached, encoded = [], []
        for image, end in ((picture(), "Why?"), (picture(), "How?"), (other, "Why?")):
            cached.append(llm.chat([asking(image, text + end)], max_tokens=1).cached_tokens)
            encoded.append(llm.statistics()["encoded_media"])
    assert cached[0] == 0 <= cached[2] < 32 < cached[1]
    assert encoded == [encoded[0], encoded[0], 2 * encoded[0]]


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4-small", "qwen3.5"])
def test_the_smallest_budget_answers_as_transformers_does(name, tmp_path):
    folder = save_vision_model(name, tmp_path / "model", tower={"intermediate_size": 12001})
    picture().save(tmp_path / "image.png")
    words = ["generate", folder, "What is it?", "--image", tmp_path / "image.png", "--ignore-eos"]
    words += ["--max-tokens", 4, "--temperature", 0, "--precision", "fp32", "--max-length", 128]
    least = smallest_budget(*words)
    answer = run_json(*words, "--ram", f"{least}MiB")
    inputs = inputs_of(processor_of(name), [asking(picture(), "What is it?")])
    expected = reference.load(folder).generate(
        **inputs, max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    assert answer["token_ids"] == expected[0, -4:].tolist()
    assert answer["peak_ram_bytes"] <= least * 2**20


def test_smolvlm_with_its_own_weights_answers_as_transformers_does(smolvlm):
    processor = AutoProcessor.from_pretrained(smolvlm, backend="pil", do_image_splitting=False)
    chat = [asking(picture(0, (300, 200)), "What is it?")]
    with headrace.LLM(smolvlm, precision="fp32", split_images="off", max_length=128) as llm:
        answer = llm.chat(chat, max_tokens=4, **GREEDY)
    assert_greedy(reference.load(smolvlm), processor, chat, answer, tolerance=1e-3)
    # Its template writes the first space again, when the answer comes back in a chat.
    assert f" {answer.text}" == processor.decode(answer.token_ids, skip_special_tokens=True)
