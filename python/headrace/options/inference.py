"""The options of the commands that ask a model, and of `LLM`."""

from functools import partial
from typing import ClassVar

from headrace.errors import InputError
from headrace.options.common import (
    COUNT,
    ChatRows,
    Chats,
    Computing,
    DataArgument,
    ModelArgument,
    Out,
    Paths,
    Seed,
    Show,
)
from headrace.options.declaring import (
    File,
    Listed,
    Option,
    Options,
    Parsed,
    PathLike,
    Size,
    choice,
    flag_of,
    option,
    switch,
)
from headrace.options.values import (
    as_counts,
    as_key,
    as_model,
    as_number,
    as_path,
    as_paths,
    as_size,
    as_size_or_zero,
    as_texts,
    as_word,
    as_words,
)


class Engine(Computing):
    kv_dir: File = option(
        None, as_path, "DIR", "keep the KV cache here, across restarts", is_written=True
    )
    kv_size: Size[int | None] = option(
        None, as_size, "SIZE", "cap on that (default: a quarter of what is free, up to 32GiB)"
    )
    kv_pool: Option[str | None] = option(
        None, as_key, "URL", "share the KV cache through this Valkey or Redis server"
    )
    kv_load: Option[str] = choice(
        ["auto", "always"], "load cached blocks where that is quicker, or always"
    )
    kv_tokens: Option[int | None] = option(
        None, as_number(int, 32, 2**24), "N", "cap on the tokens cached where it computes"
    )
    kv_type: Option[str | None] = choice(
        ["bf16", "int8"], "of the cached keys and values (default: --precision)", has_default=False
    )
    speculate: Option[str] = choice(
        ["auto", "off", "ngram", "mtp", "self"], "what guesses ahead, which changes no answer"
    )
    draft: Parsed[PathLike | None, str | None] = option(
        None, as_model, "MODEL", "a small model with the same tokenizer, to guess ahead"
    )
    max_sequences: Option[int | None] = option(
        None, as_number(int, 1, 4096), "N", "answers computed at once (default: planned)"
    )
    no_generation_config: Option[bool] = switch(
        "take only the end tokens from generation_config.json"
    )

    def check(self) -> None:
        self.only_with(self.kv_dir, "--kv-dir", "kv_size")
        if self.precision == "fp32" and self.flagged("kv_type") == "bf16":
            raise InputError("--kv-type bf16 needs --precision bf16")
        if self.speculate not in ("auto", "mtp") and self.flagged("draft"):
            raise InputError(f"--draft has no effect with --speculate {self.speculate}")


class Asking(Chats, Engine, Seed):
    """The defaults of each answer."""

    no_think: Option[bool] = switch("switch the model's reasoning off")
    reasoning_effort: Option[str | None] = option(
        None, as_word, "low|medium|high", "how long the model reasons, if it knows this"
    )
    max_tokens: Option[int | None] = option(None, COUNT, "N", "the most tokens of an answer")
    temperature: Option[float | None] = option(
        None, as_number(float, 0, 100), "T", "0 is greedy (default: the model's, or 0)"
    )
    top_p: Option[float | None] = option(
        None, as_number(float, 0, 1), "P", "draw from the likeliest that make up this share"
    )
    top_k: Option[int | None] = option(
        None, as_number(int, 0, 2**30), "K", "draw from this many, or 0 for all"
    )
    min_p: Option[float | None] = option(
        None, as_number(float, 0, 1), "P", "leave out those under this share of the likeliest"
    )
    repetition_penalty: Option[float | None] = option(
        None, as_number(float, 0.01, 100), "R", "as in Transformers"
    )
    stop: Listed[str] = option(None, as_texts, "TEXT", "end the answer before this", repeats=True)
    ignore_eos: Option[bool] = switch("go on past the end token")
    json_schema: File = option(None, as_path, "FILE", "answer in JSON of this schema")
    regex: Option[str | None] = option(None, as_word, "PATTERN", "answer with a match of this")

    def check(self) -> None:
        for name in ("top_p", "top_k", "min_p"):
            if self.temperature == 0 and self.flagged(name) not in (None, int(name == "top_p")):
                raise InputError(f"{flag_of(name)} needs a draw, but --temperature 0 is greedy")


class Prompting(Asking):
    """For prompts that may be chats or plain text."""

    raw: Option[bool] = switch("continue the prompt, with no chat template")

    def check(self) -> None:
        for name in ("system", "chat_template", "no_think", "reasoning_effort", "image", "audio"):
            if self.raw and name in self.declared and self.flagged(name):
                raise InputError(f"{flag_of(name)} needs the chat template, which --raw leaves out")


class Attached(Options):
    image: Paths = option(None, as_paths, "FILE", "an image to ask about", repeats=True)
    audio: Paths = option(None, as_paths, "FILE", "a sound to ask about", repeats=True)


class Conversing(Asking):
    """For chats whose media are not known before the model loads."""

    media_ram: Size[int | None] = option(
        None,
        as_size_or_zero,
        "SIZE",
        "of --ram, what media may take, or 0 for text only (default: 256MiB, if it fits)",
    )


class ChatOptions(Attached, Conversing, ModelArgument, command="chat"):
    pass


class LlmOptions(Conversing, ModelArgument, command="LLM"):
    pass


class PromptArgument(ModelArgument, kw_only=False):
    prompt: Option[str | None] = option(None, str, "PROMPT", "the text, or - for standard input")


class GenerateOptions(Attached, Prompting, PromptArgument, command="generate"):
    pass


class BatchOptions(ChatRows, Prompting, Out, DataArgument, command="batch"):
    helps: ClassVar[dict[str, str]] = {
        "data": "OpenAI batch requests, a .txt file with a prompt a line, or rows as for `eval`",
        "out": "the file of results, as in --out results.jsonl",
    }

    prompt_template: Option[str | None] = option(
        None, as_word, "TEXT|FILE", "makes a prompt of each row, as in 'Translate: {text}'"
    )
    choices: Listed[str] = option(
        None, as_words, "LIST", "label each row with one of these, as in yes,no"
    )

    def check(self) -> None:
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        for name in (*names, "json_schema", "regex"):
            if self.choices and self.flagged(name):
                raise InputError(f"{flag_of(name)} has no effect on the scores of --choices")


class EvalOptions(Show, ChatRows, Prompting, Out, DataArgument, command="eval"):
    metrics: Listed[str] = option(
        None, as_words, "LIST", "of perplexity, choice, exact, bleu, rouge, script and wer"
    )
    script: Option[str | None] = option(
        None, as_word, "NAME", "the wanted script, such as Hant, Hans, Thai or Latn"
    )
    extract: Option[str | None] = option(
        None, as_word, "PATTERN", "compare only the last match of this, or the last `number`"
    )
    language: Option[str | None] = option(
        None, as_word, "CODE", "for Whisper, what is spoken, such as en (default: detected)"
    )
    limit: Option[int | None] = option(None, COUNT, "N", "score only the first N examples")


class BenchOptions(Engine, Seed, Out, ModelArgument, command="bench"):
    prompt_lengths: Listed[int] = option(
        None, as_counts, "LIST", "tokens of a prompt (default: 128,1024)"
    )
    output_lengths: Listed[int] = option(
        None, as_counts, "LIST", "tokens of an answer (default: 64)"
    )
    concurrency: Listed[int] = option(
        None, partial(as_counts, most=4096), "LIST", "requests at once (default: 1,8)"
    )
    rounds: Option[int] = option(3, as_number(int, 1, 1000), "N", "requests of each client")
    plot: File = option(None, as_path, "FILE", "draw the results, as HTML or SVG", is_written=True)
