import io
import re

import pytest

from calrt_async import Generator, Runtime
from calrt_async.cli import terminal
from tests.support.decoders import write_folder


@pytest.fixture
def type_in(monkeypatch):
    def type_in(text, *, at_terminal=False):
        keyboard = io.StringIO(text)
        keyboard.isatty = lambda: at_terminal
        monkeypatch.setattr("sys.stdin", keyboard)

    return type_in


@pytest.fixture
def prompts(monkeypatch):
    seen, stream = [], Generator.stream

    def record(generator, prompt, **settings):
        seen.append(prompt)
        return stream(generator, prompt, **settings)

    monkeypatch.setattr(Generator, "stream", record)
    return seen


def test_each_line_is_a_turn_of_one_conversation(calrt, tmp_path, type_in, prompts):
    type_in("\ufeffab\r\n\nba\r/new\né")
    done = calrt.attempt("chat", write_folder(tmp_path), "--system", "be", "--max-tokens", 6)
    assert done.status == 0, done.err
    with Runtime(threads=1) as runtime:
        said = runtime.load_generator_sync(tmp_path).generate_sync(prompts[0], max_tokens=6).text
    assert [[message["content"] for message in each] for each in prompts] == [
        ["be", "ab"],
        ["be", "ab", said, "ba"],
        ["be", "é"],
    ]
    assert [message["role"] for message in prompts[1]] == ["system", "user", "assistant", "user"]
    assert len(re.findall(r"6 tokens, [\d.]+ a second", done.err)) == 3


def test_a_model_without_a_template_continues_each_line(calrt, tmp_path, type_in, prompts):
    type_in("ab\nba\n")
    calrt("chat", write_folder(tmp_path, tokenizer_config=None), "--max-tokens", 2)
    assert prompts == ["ab", "ba"]


def test_a_mistake_ends_a_script_but_not_a_person(calrt, tmp_path, type_in):
    assert "top_p" in calrt.refusal("chat", "absent", "--top-p", 2)
    lines = "x" * 2000 + "\nab\n"
    type_in(lines)
    assert "context" in calrt.refusal("chat", write_folder(tmp_path))
    type_in(lines, at_terminal=True)
    done = calrt.attempt("chat", tmp_path, "--max-tokens", 3)
    assert done.status == 0 and "context" in done.err and "3 tokens" in done.err


def test_ctrl_c_stops_only_the_answer(calrt, tmp_path, type_in, monkeypatch):
    def write(text):
        if text != "\n":
            raise KeyboardInterrupt

    monkeypatch.setattr(terminal, "write", write)
    type_in("ab\nba\n", at_terminal=True)
    done = calrt.attempt("chat", write_folder(tmp_path))
    assert (done.status, done.err.count("; stopped")) == (0, 2)


def test_a_models_text_cannot_drive_the_terminal(capsys):
    terminal.write("a\x1b[2J\x9b\r\u202e\tb\n👩\u200d🔬")
    assert capsys.readouterr().out == "a\\x1b[2J\\x9b\\r\\u202e\tb\n👩\u200d🔬"
