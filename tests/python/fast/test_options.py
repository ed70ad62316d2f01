"""Each command takes its own options and no others, by flag, keyword or config file."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import headrace
import pytest
from headrace.cli import main
from headrace.cli.parsing import parse
from headrace.options.commands import COMMANDS
from headrace.options.declaring import flag_of
from helpers.support import ROOT, read_rows, write_rows
from helpers.tiny_models import with_tokenizer

FLAGS = {
    name: option
    for command in COMMANDS.values()
    for name, option in command.declared.items()
    if name not in command.arguments
}
FUNCTIONS = {
    "train": lambda: headrace.train,
    "plan": lambda: headrace.plan,
    "transcribe": lambda: headrace.transcribe,
    "compose": lambda: headrace.compose,
    "eval": lambda: headrace.evaluate,
    "batch": lambda: headrace.batch,
    "export": lambda: headrace.export,
    "merge": lambda: headrace.merge,
    "quantize": lambda: headrace.quantize,
    "graph train": lambda: headrace.graph.train,
}


def refusal(*words):
    with pytest.raises(headrace.InputError) as caught:
        parse(list(map(str, words)))
    return str(caught.value)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_lists_its_flags_and_refuses_all_others(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    shown, command = capsys.readouterr().out, COMMANDS[name]
    own = {flag_of(each) for each in command.declared if each not in command.arguments}
    assert f"usage: headrace {name}" in shown
    assert set(re.findall(r"^  (--[\w-]+)", shown, re.M)) == own
    assert own >= {"--ram", "--vram", "--disk", "--device", "--threads", "--config", "--json"}
    for other in FLAGS.keys() - command.declared.keys():
        said = refusal(*name.split(), flag_of(other), "1")
        assert said.startswith(f"{flag_of(other)}: not an option of `{name}`, but of `")


def test_every_option_is_read_somewhere():
    package = Path(headrace.__file__).parent
    files = [path for path in package.rglob("*.py") if path.parent.name != "options"]
    source = "".join(path.read_text() for path in files)
    assert [
        n for n in FLAGS.keys() - {"config", "gguf"} if not re.search(rf"\b{n}\b", source)
    ] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve m --temperature 0", "of `serve`, but of `eval`, `chat`, `generate`, `batch`"),
        ("serve m --max-tokens 5", "Did you mean --kv-tokens?"),
        ("train m d --epoch=3", "--epoch: not an option of `train`\n  Did you mean --epochs?"),
        ("train m d --batch_tokens 3", "--batch_tokens"),
        ("plan m --task serve --epochs 3", "not an option of `plan --task serve`, but of `train`"),
        ("plan m d --task serve", "DATA: not an option of `plan --task serve`"),
        ("plan m --kv-tokens 64", "not an option of `plan --task train`"),
        ("train m d --metrics-host ::", "--metrics-host needs --metrics-port"),
        ("export r --out d --precision fp32", "--precision needs --gguf"),
        ("generate m p --raw --no-think", "--no-think needs the chat template"),
        ("train m d --eval-data a b", "--eval-data takes one file or folder"),
        ("train m d --eval-data a --eval-data=b", "--eval-data takes one file or folder"),
        ("train m d --objective dpo --split-turns", "--split-turns needs --objective sft"),
        ("graph fit d", "expected `headrace graph train`"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused_by_name(words, message):
    assert message in refusal(*words.split())


def test_lists_add_up_over_flags_and_a_stop_keeps_its_commas():
    words = "eval m d --metrics bleu --metrics rouge,exact --stop a,b --stop c --columns prompt=a"
    options = parse([*words.split(), "--columns", "completion=b"])
    assert (options.metrics, options.stop) == (["bleu", "rouge", "exact"], ["a,b", "c"])
    assert options.columns == {"prompt": "a", "completion": "b"}
    assert parse(["generate", "m", "--", "--epochs"]).prompt == "--epochs"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_the_options_of_its_command_as_typed_keywords(name):
    function = FUNCTIONS[name]()
    parameters = inspect.signature(function).parameters
    assert parameters.keys() == COMMANDS[name].declared.keys()
    assert parameters["ram"].annotation == int | str | None
    assert function.__doc__
    with pytest.raises(headrace.InputError, match=f"--max-queue: not an option of `{name}"):
        function(max_queue=1)


def test_a_type_checker_sees_the_keywords(tmp_path):
    calls = ["train('m', 'd', ram='2GiB', lr=1e-4)", "train('m', lr='x')", "LLM('m', epochs=1)"]
    script = tmp_path / "script.py"
    script.write_text("\n".join(["import headrace", *(f"headrace.{call}" for call in calls)]))
    words = [sys.executable, "-m", "mypy", "--no-site-packages", "--config-file", "", script]
    words += ["--follow-imports", "silent", "--cache-dir", tmp_path]
    said = subprocess.run(words, env={"MYPYPATH": ROOT / "python"}, capture_output=True, text=True)
    errors = re.findall(r"script.py:(\d): error: .*\[(.*)\]", said.stdout)
    assert errors == [("3", "arg-type"), ("4", "call-arg")]


def test_one_config_file_serves_several_commands_and_its_values_stay_as_typed(tmp_path):
    config = tmp_path / "all.yaml"
    config.write_text(
        "model: 1.10\nlr: 1e-3\nport: 0\nsystem: no\nchoices: [yes, no]\nno-shuffle: yes\nsteps:\n"
    )
    train, serve, batch = (parse([n, "--config", str(config)]) for n in ("train", "serve", "batch"))
    assert (train.model, train.lr, train.no_shuffle, train.steps) == ("1.10", 1e-3, True, None)
    assert (serve.port, serve.system, batch.choices) == (0, "no", ["yes", "no"])


def test_a_flag_wins_over_a_config_file_that_it_makes_idle(tmp_path):
    (config := tmp_path / "all.yaml").write_text("temperature: 0.7\ntop_p: 0.9\nsystem: Hi\n")
    assert parse(["generate", "--config", str(config), "--temperature", "0", "--raw"]).raw
    assert parse(["batch", "--config", str(config), "--choices", "a,b"]).choices == ["a", "b"]
    assert parse(["train", "m", "--eval-data", "a", "d"]).data == [Path("d")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2", ":2: lr is there twice"),
        ("batch-tokens: 1\nbatch_tokens: 2", "batch-tokens is there twice"),
        ("system: [a, b]", "system: expected a single value"),
        ("config: other.yaml", "cannot name another"),
    ],
)
def test_a_config_file_that_would_lose_a_value_is_refused(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    assert message in refusal("train", "--config", tmp_path / "run.yaml")


def test_system_reaches_the_chats_that_have_none_in_training(tiny, tmp_path, capsys):
    with_tokenizer(tiny)
    chat = [{"role": "user", "content": " 5"}, {"role": "assistant", "content": " 6"}]
    with_system = [[{"role": "system", "content": text}, *chat] for text in (" 7 8", " 9")]
    results = []
    for name, chats, flags in (
        ("a", [chat, with_system[1]], ["--system", " 7 8"]),
        ("b", with_system, []),
    ):
        data = write_rows(tmp_path / f"{name}.jsonl", [{"messages": each} for each in chats])
        assert main(["data", str(tiny), str(data), "--json", *flags]) == 0
        rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert main(["train", str(tiny), str(data), "--out", str(tmp_path / name), *flags]) == 0
        results.append((rows, read_rows(tmp_path / name / "metrics.jsonl")[0]["loss"]))
    assert results[0] == results[1]
