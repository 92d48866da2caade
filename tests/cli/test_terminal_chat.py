import json
import signal

import pytest

from tests.kit import tiny
from tests.kit.fork import WINDOWS
from tests.kit.server import CHAT, cortexlite
from tests.kit.terminal import BACKSPACE, chat

pytestmark = pytest.mark.timeout(90, func_only=True)


def test_in_a_terminal_ctrl_c_cuts_a_reply_and_the_chat_goes_on(server):
    with chat(CHAT, "--temperature=0", env=server.env) as terminal:
        terminal.type(f"Write a very long storx{BACKSPACE}y.", until=" the ")
        terminal.process.send_signal(signal.SIGINT)
        assert len(terminal.until(">>> ")) < 400
        terminal.type("/clear")
        assert "Paris" in terminal.type("What is the capital of France?")


def test_commands_are_obeyed_and_never_sent_and_a_chat_outlives_its_run(tmp_path):
    model, env = (
        tiny.scripted(tmp_path / "m.gguf", ["Yo", "ho"]),
        {"CORTEXLITE_HOME": str(tmp_path)},
    )
    with chat(model, "--context=128", env=env) as terminal:
        for line in (
            "/sett system x",
            "/etc/hosts is what?",
            "/set parameter heat 1",
            "/set parameter top_p 7",
            "/set parameter num_ctx 16000",
            "/set parameter num_ctx 0",
            "/set parameter seed",
            "/set nothink high",
            "/set verbose off",
            "/clear that up, please",
        ):
            said = terminal.type(line)
            assert ("Error" in said, "Yo" in said) == (True, False)
        terminal.type('/set system """Be', until="... ")
        terminal.type('brief"""')
        terminal.type('"""/one', until="... ")
        assert "Yoho" in terminal.type('two"""')
        assert "may change nothing" in terminal.type("/set think")
        assert "Set num_predict to 1." in terminal.type("/set parameter num_predict 1")
        terminal.type("/set parameter num_ctx 126")
        assert "cut after 1" in terminal.type("Again")
        assert "cortexlite run mine" in terminal.type("/save mine")
        assert "oldest 2 turns were dropped" in terminal.type("a" * 60)
        assert "126" in terminal.type("/show info")
    saved = json.loads((tmp_path / "chats/mine.json").read_text())
    assert [turn["content"] for turn in saved["messages"]] == ["/one\ntwo", "Yoho", "Again", "Yo"]
    with chat(tiny.scripted(tmp_path / "other.gguf", ["No"]), env=env) as terminal:
        if not WINDOWS:  # where typed lines are not kept
            assert "architecture" in terminal.type("\x1b[A")
        assert "Loaded m, with 4 messages" in terminal.type("/load mine")
        assert "Be\r\nbrief" in terminal.type("/show system")
        assert "126" in terminal.type("/show info")
        assert "cut after 1" in terminal.type("More")
    resumed = cortexlite("run", "mine", "More", env=env)
    assert resumed.stdout == "Yo\n" and "from 4 saved messages" in resumed.stderr


def test_run_holds_a_reply_to_a_format(llama):
    assert cortexlite("run", llama, "?", "--threads=1", '--format={"const": [1]}').stdout == "[1]\n"
