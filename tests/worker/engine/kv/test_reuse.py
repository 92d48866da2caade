"""Forks, prefix reuse, drafts and preemption on each kind of memory, against an uncached run.

Wrong reuse is silent. So each reply is scored again as a prompt, which bypasses the cache, and
must get the log-probabilities that it got when it was generated.
"""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.kit.server import Running, eventually, user
from tests.kit.tiny import ARCHITECTURES, TEMPLATE, random_model

LETTERS = {str(token): 20 for token in b"abcdefgh"}

pytestmark = pytest.mark.parametrize("model", ARCHITECTURES)


@pytest.fixture(scope="module")
def plain(tiny_folder):
    with Running("--models-dir", tiny_folder, "--no-speculate") as server:
        yield server


@pytest.fixture(scope="module")
def cramped(tiny_folder):
    with Running("--models-dir", tiny_folder, "--context=256", "--kv-cells=256") as server:
        yield server


def letters(seed, count):
    return Random(seed).choices(b"abcdefgh", k=count)


def generate(server, model, prompt, **options):
    body = {"max_tokens": 24, "seed": 1, "logit_bias": LETTERS, "logprobs": 0} | options
    return server.ask("completions", model=model, prompt=prompt, **body)


def verify(server, model, prompt, reply):
    for choice in reply["choices"]:
        tokens = prompt + list(choice["text"].encode())
        again = generate(server, model, tokens, echo=True, max_tokens=0)
        assert cached(again) == 0
        expected = again["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.02)


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_forks_compute_what_lone_sequences_do(lab, model):
    prompt = letters(1, 70)
    verify(lab, model, prompt, generate(lab, model, prompt, n=11))


def test_a_continuation_reuses_the_reply_before_it(lab, model):
    prompt = letters(2, 70)
    prompt += [*generate(lab, model, prompt)["choices"][0]["text"].encode(), *b"abc"]
    reply = generate(lab, model, prompt)
    assert cached(reply) == 70 + 23
    verify(lab, model, prompt, reply)


def test_part_of_a_prompt_is_reused(lab, model):
    start = letters(3, 900)
    generate(lab, model, [*start, *b"x", *letters(4, 1500)])
    prompt = [*start, *b"y", *letters(5, 9)]
    reply = generate(lab, model, prompt)
    assert (900 if model == "llama" else 810) <= cached(reply) <= 900
    verify(lab, model, prompt, reply)


def test_a_new_task_an_edit_and_dropped_reasoning_all_keep_the_system_prompt(lab, new_path, model):
    thoughts = "{{ m.reasoning_content if loop.revindex < 3 }}{{ m.content }}"
    template = {"tokenizer.chat_template": TEMPLATE.replace("{{ m.content }}", thoughts)}
    name = random_model(new_path(), model, metadata=template).stem
    system = [{"role": "system", "content": bytes(letters(8, 2000)).decode()}]

    def reused(*messages):
        body = {"model": name, "messages": [*system, *messages], "max_tokens": 1}
        return cached(lab.ask("chat/completions", **body))

    task = user(bytes(letters(9, 300)).decode())
    thought = {"role": "assistant", "content": "so", "reasoning_content": "why " * 100}
    assert reused(*task) == 0
    assert reused(*user("Another task")) > 2000
    assert reused(*task, thought, *user("Go on")) > 2300
    assert reused(*task, thought, *user("Go back")) > 2700
    assert reused(*task, thought, *user("Go back"), thought, *user("And?")) > 2300


def test_an_evicted_prefix_comes_back_from_memory_and_from_disk(tiny_folder, tmp_path, model):
    path, options = tiny_folder / f"{model}.gguf", ("--context=1024", "--kv-cells=1024")
    first, second = letters(10, 700), letters(11, 700)
    with Running(path, *options, "--cache-dir", tmp_path / "cache") as server:
        cold = generate(server, model, first)
        generate(server, model, second)
        replies = [generate(server, model, first)]
        server.ask("models/stop", model=model)
        replies.append(generate(server, model, first))
        server.process.terminate()
        server.process.wait()
    with Running(path, *options, "--cache-dir", tmp_path / "cache") as server:
        assert cached(generate(server, model, second)) == 699
        replies.append(generate(server, model, first))
        for reply in replies:
            assert (cached(reply), reply["choices"][0]["text"]) == (699, cold["choices"][0]["text"])
        verify(server, model, first, replies[-1])


def test_prompts_that_arrive_together_decode_their_common_start_once(lab, model):
    prompts = [[*letters(6, 300), ending, *b"ab"] for ending in b"stuv"]
    reply = generate(lab, model, prompts)
    assert cached(reply) == 3 * 300
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        verify(lab, model, prompt, {"choices": [choice]})


def test_a_chat_turn_hits_the_cache_even_if_the_last_reply_was_edited(lab, model):
    messages = user(bytes(letters(7, 200)).decode())
    lab.ask("chat/completions", model=model, messages=messages, max_tokens=8)
    messages += [{"role": "assistant", "content": "edited"}, *user("next")]
    assert cached(lab.ask("chat/completions", model=model, messages=messages, max_tokens=1)) > 200


@pytest.mark.parametrize("earlier", [[], [98] * 300], ids=["after BOS", "after a context"])
def test_a_checkpoint_is_at_the_end_of_a_system_prompt(lab, model, earlier):
    system = bytes(letters(8 + len(earlier), 400)).decode()
    before = lab.metric("cached_tokens_total", model)
    for prompt in ("x" * 90, "y" * 90):
        body = {"model": model, "system": system, "prompt": prompt, "context": earlier}
        lab.http.post("/api/generate", json=body | {"options": {"num_predict": 1}})
    shared = (len(earlier) or 1) + len(f"|system\n{system}||user\n")
    # The last shared token could merge with the next, so the checkpoint is before it.
    eventually(lambda: lab.metric("cached_tokens_total", model) - before >= shared - 1, 5)


def test_kept_and_rejected_drafts_change_nothing(lab, plain, model):
    def counts():
        return [lab.metric(f"draft_tokens{n}_total", model) for n in ("", "_accepted")]

    prompt, bias, before = list(b"a" * 40), {"97": 22.5, "98": 20}, counts()
    options = {"max_tokens": 400, "logit_bias": bias, "temperature": 0.7, "top_k": 2}
    reply = generate(lab, model, prompt, **options)
    drafted, kept = (now - then for now, then in zip(counts(), before, strict=True))
    assert 20 < kept < drafted
    verify(lab, model, prompt, reply)
    undrafted = generate(plain, model, prompt, **options)
    assert undrafted["choices"][0]["text"] == reply["choices"][0]["text"]


def test_requests_that_fit_alone_but_not_together_all_complete(cramped, model):
    prompts = [letters(seed, 60) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda p: generate(cramped, model, p, n=2, max_tokens=190), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["usage"]["completion_tokens"] == 380
        verify(cramped, model, prompt, reply)


def test_chats_that_take_turns_each_keep_their_prefix(lab, model):
    chats = [user(bytes(letters(seed, 100)).decode()) for seed in range(20, 25)]
    for turn in range(3):
        for messages in chats:
            reply = lab.ask("chat/completions", model=model, messages=messages, max_tokens=4)
            assert not turn or cached(reply) > 100 + 25 * (turn - 1)
            messages += [{"role": "assistant", "content": "edited"}, *user("next")]
