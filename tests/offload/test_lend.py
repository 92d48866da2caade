"""`cortexlite lend` and `serve --rpc`, on loopback."""

import json
import socket
from contextlib import ExitStack, suppress

import numpy as np

from tests.kit import shapes
from tests.kit.cards import NO_REAL_CARDS, Cards
from tests.kit.lending import Lending
from tests.kit.scores import REAL_TOLERANCE, real_scores
from tests.kit.server import CHAT, Running, children, cortexlite, eventually, failure_line, gone


def test_two_lenders_run_real_weights_and_a_second_model_as_a_local_run_does(server, llama, cards):
    with Lending() as cpu, Lending(env=cards(8192).env) as card:
        assert "Lending CPU" in cpu.printed and "Lending CARD0" in card.printed
        rpc = f"--rpc={cpu.address},{card.address}"
        with Running(
            CHAT, llama, rpc, "--tensor-split=1,1", "--context=512", env=NO_REAL_CARDS
        ) as far:
            places = [used["description"] for used in far.card(CHAT)["worker"]["cards"]]
            assert places == [cpu.address, card.address]
            assert np.abs(real_scores(far) - real_scores(server)).mean() < REAL_TOLERANCE
            counting = {"prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0, "max_tokens": 6}
            for running in (far, server):
                assert running.complete(CHAT, **counting)[0]["text"] == " 7, 8,"
            assert len(far.complete("llama", "Hello", n=3, max_tokens=8)) == 3
            assert len(json.loads(cortexlite("doctor", "--json", rpc).stdout)["gpus"]) == 2


def test_a_lender_that_dies_fails_its_requests_clearly_and_the_model_returns_with_it(llama):
    endless = {"model": "llama", "prompt": "a", "max_tokens": 4000, "ignore_eos": True, "n": 8}
    with ExitStack() as stack:
        lender = stack.enter_context(Lending())
        server = stack.enter_context(Running(llama, f"--rpc={lender.address}", env=NO_REAL_CARDS))
        before = server.complete("llama", "Hello", temperature=0)
        for _ in range(3):  # more often than a model may crash before it has to wait
            workers = children(lender.process.pid)
            with server.http.stream(
                "POST", "/v1/completions", json=endless | {"stream": True}
            ) as reply:
                lines = reply.iter_lines()
                next(lines)
                lender.process.kill()
                last = [line for line in lines if line.startswith("data: {")][-1]
            error = json.loads(last[6:])["error"]
            assert f"lost its connection to the lender at {lender.address}" in error["message"]
            eventually(lambda: all(gone(worker.pid) for worker in workers))  # noqa: B023
            refusal = server.refused("completions", 503, **endless)
            assert f"{lender.address} cannot be used: connection refused" in refusal.message
            lender = stack.enter_context(Lending(port=lender.port))
            server.ask("models/start", model="llama")
        lender.process.terminate()  # while the model is idle
        assert lender.process.wait(20) == 0
        eventually(lambda: not server.loaded())
        stack.enter_context(Lending(port=lender.port))
        assert server.complete("llama", "Hello", temperature=0) == before


def test_it_listens_on_loopback_whatever_serve_is_told_and_outlives_a_stray_client(llama):
    with Lending(env={"CORTEXLITE_HOST": "0.0.0.0"}) as lender:
        assert lender.address.startswith("127.0.0.1:")
        with socket.create_connection(("127.0.0.1", lender.port), 20) as stray, suppress(OSError):
            stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert stray.recv(100) == b""
        shown = cortexlite("show", llama, f"--rpc={lender.address}", env=NO_REAL_CARDS).stdout
        assert f"RPC0 ({lender.address}), 3 of 3 layers" in shown


def test_a_device_that_is_not_there_is_refused():
    result = cortexlite("lend", "--port=0", "--device=CUDA9", env=NO_REAL_CARDS)
    assert "no device 'CUDA9'" in failure_line(result)


def test_our_own_card_is_filled_before_a_lender_gets_anything(tmp_path, cards):
    file = shapes.write(tmp_path / "hybrid.gguf", "qwen3.5-4b", vocabulary=4000)
    with Lending(env=Cards(tmp_path / "far", 65536).env) as lender:

        def layers(mib):
            flags = "--json", "--context=16384", f"--rpc={lender.address}"
            shown = json.loads(cortexlite("show", file, *flags, env=cards(mib).env).stdout)
            return {card["device"]: card["layers"] for card in shown["cards"]}

        assert layers(4608) == {"CARD0": 33}
        small = layers(3584)
        assert small["CARD0"] > small["RPC0"] > 0
