"""Sample chats, real templates, and a tokenizer of bytes to render them with."""

import re
from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TRL_TEMPLATES = files("trl") / "chat_templates"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's weather.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]
CHATS = {
    "one turn": [say("user", "Question one?"), say("assistant", "Answer one.")],
    "several turns": [
        say("system", "Be brief."),
        say("user", "Question one?"),
        say("assistant", "Answer één 🙂"),
        say("user", "Answer één 🙂"),
        say("assistant", "Question one?"),
    ],
    "a tag first": [say("user", "Question one?"), say("assistant", "<thing>One</thing>")],
    "thinking": [
        say("user", "Question one?"),
        say("assistant", "Answer one."),
        say("user", "Question two?"),
        say("assistant", "Answer two.", reasoning_content="Pondering."),
    ],
    "tools": [
        say("user", "Question one?"),
        say("assistant", "", tool_calls=[CALL]),
        say("tool", "Drizzle", tool_call_id="abcdefghi"),
        say("assistant", "Answer one."),
    ],
}
SPECIAL = re.compile(r"<\|[\w]+\|>|<｜[^｜]+｜>|</s>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
# The end token of each model's last answer, and whether its template renders tools and their calls.
REAL_TEMPLATES = {
    "HuggingFaceTB-SmolLM3-3B": ("<|im_end|>", False),
    "Qwen-Qwen2.5-7B-Instruct": ("<|im_end|>", True),
    "Qwen-Qwen3-0.6B": ("<|im_end|>", True),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("<｜end▁of▁sentence｜>", False),  # noqa: RUF001
    "meta-llama-Llama-3.1-8B-Instruct": ("<|eot_id|>", True),
    "meta-llama-Llama-3.2-3B-Instruct": ("<|eot_id|>", True),
    "microsoft-Phi-3.5-mini-instruct": ("<|end|>", False),
    "mistralai-Mistral-Nemo-Instruct-2407": ("</s>", True),
    "openai-gpt-oss-120b": ("<|return|>", True),
    "trl-gemma3": ("<end_of_turn>", False),
}


def byte_tokenizer(template, folder, eos_token):
    """A token for each byte and for each of the template's markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(SPECIAL.findall(template))))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token=eos_token, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def trained_pieces(tokenizer, labels):
    text = "".join("\0" if label == -100 else chr(label + 1) for label in labels)
    return [tokenizer.decode([ord(c) - 1 for c in run]) for run in text.split("\0") if run]
