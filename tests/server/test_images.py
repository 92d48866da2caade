import json

import pytest

from tests.kit import tiny
from tests.kit.images import encoded, parts, plain, png_of, saved, url, word
from tests.kit.server import Running, cortexlite, failure_line, user

KINDS = ["qwen2vl", "llama", "gemma3", "lfm2"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    for kind in KINDS:
        tiny.seeing(folder / kind, kind)
    tiny.random_model(folder / "blind.gguf")
    tiny.seeing(folder / "odd", "llama")
    tiny.projector(folder / "odd/mmproj-F32.gguf", width=48)
    return folder


@pytest.fixture(scope="module")
def eyes(folder):
    with Running("--models-dir", folder, env={"CORTEXLITE_HOME": str(folder / "home")}) as server:
        yield server


def look(server, model, messages, **body):
    """The reply's log-probabilities, and its usage."""
    body = {"max_tokens": 6, "temperature": 0, "logprobs": True, "logit_bias": {"97": 30}} | body
    reply = server.ask("chat/completions", model=model, messages=messages, **body)
    return [token["logprob"] for token in reply["choices"][-1]["logprobs"]["content"]], reply[
        "usage"
    ]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_the_starter_reads_a_word_names_a_colour_and_remembers_the_picture(tmp_path):
    # In the shared home, it would raise the body limit of every other test's server.
    with Running("smolvlm-256m", env={"CORTEXLITE_HOME": str(tmp_path)}) as server:
        assert "vision" in server.card("smolvlm-256m")["capabilities"]
        picture = word("HELLO", "yellow")

        def answer(question):
            reply = server.openai.chat.completions.create(
                model="smolvlm-256m",
                messages=user(parts(picture, question)),
                temperature=0,
                max_tokens=16,
            )
            return reply.choices[0].message.content.lower(), reply.usage

        assert "hello" in answer("What word is written here?")[0]
        colour, usage = answer("What colour is the background?")
        assert "yellow" in colour
        assert usage.prompt_tokens_details.cached_tokens > 5 * 64


@pytest.mark.parametrize("model", KINDS)
def test_a_picture_is_reused_and_another_of_its_size_is_not(eyes, folder, model):
    first = user(parts(word("a", size=(168, 112)), "What is in this picture, please?"))
    later = [*first, {"role": "assistant", "content": "aa"}, *user(parts(plain("blue"), "And?"))]
    alone, usage = look(eyes, model, first)
    forked, _ = look(eyes, model, first, n=8)
    assert forked == pytest.approx(alone, abs=0.02)
    warm, follow_up = look(eyes, model, later)
    assert cached(follow_up) >= usage["prompt_tokens"] - 2
    saved_again = saved(word("a", size=(168, 112)), "WEBP", lossless=True)
    assert (
        cached(look(eyes, model, user(parts(saved_again, "What is in this picture, please?")))[1])
        > 24
    )
    other, fresh = look(
        eyes, model, user(parts(word("b", "red", (168, 112)), "What is in this picture, please?"))
    )
    assert (cached(fresh) < 10, fresh["prompt_tokens"]) == (True, usage["prompt_tokens"])
    assert other != pytest.approx(alone, abs=0.02)
    eyes.ask("models/stop", model=model)
    assert look(eyes, model, later)[0] == pytest.approx(warm, abs=0.02)


@pytest.mark.parametrize("model", KINDS)
def test_a_large_picture_gives_the_same_in_small_chunks_beside_a_stream(eyes, model):
    messages = user(parts(word("a", size=(700, 560)), "?"))
    alone, _ = look(eyes, model, messages)
    eyes.ask("models/stop", model=model)
    body = {"model": model, "prompt": "a", "max_tokens": 3000, "ignore_eos": True, "stream": True}
    with eyes.http.stream("POST", "/v1/completions", json=body):
        assert look(eyes, model, messages)[0] == pytest.approx(alone, abs=0.02)


def test_every_dialect_sees_the_same_in_messages_and_in_tool_results(eyes):
    picture, body = plain("green"), {"model": "qwen2vl", "max_tokens": 1}
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(picture)},
    }
    item = {"type": "input_image", "image_url": url(picture)}
    text, ollama = (
        {"type": "text", "text": "?"},
        {"model": "qwen2vl", "stream": False, "options": {"num_predict": 1}},
    )

    def count(chat, items, turns, messages):
        anthropic = eyes.ask("messages", messages=turns, **body)["usage"]
        return {
            eyes.ask("chat/completions", messages=chat, **body)["usage"]["prompt_tokens"],
            eyes.ask("responses", model="qwen2vl", input=items, max_output_tokens=1)["usage"][
                "input_tokens"
            ],
            anthropic["input_tokens"] + anthropic["cache_read_input_tokens"],
            eyes.ask("api/chat", messages=messages, **ollama)["prompt_eval_count"],
            eyes.ask("tokenize", model="qwen2vl", messages=chat)["count"],
        }

    own = {"content": "?", "images": [encoded(picture)]}
    (tokens,) = count(
        user(parts(picture, "?")), user([item, text]), user([block, text]), [own | {"role": "user"}]
    )
    assert tokens == eyes.ask("tokenize", model="qwen2vl", messages=user("?"))["count"] + 4 * 3 + 2
    assert (
        eyes.ask("api/generate", prompt="?", images=own["images"], **ollama)["prompt_eval_count"]
        == tokens
    )
    (in_result,) = count(
        [{"role": "tool", "content": parts(picture, "?")}],
        [{"type": "function_call_output", "call_id": "", "output": [item, text]}],
        user([{"type": "tool_result", "content": [block, text]}]),
        [own | {"role": "tool"}],
    )
    assert (
        in_result
        == eyes.ask("tokenize", model="qwen2vl", messages=[{"role": "tool", "content": "?"}])[
            "count"
        ]
        + 14
    )
    stored = eyes.ask("responses", model="qwen2vl", input=user([item, text]), max_output_tokens=1)
    again = eyes.ask(
        "responses",
        model="qwen2vl",
        input="So?",
        previous_response_id=stored["id"],
        max_output_tokens=1,
    )
    assert again["usage"]["input_tokens_details"]["cached_tokens"] >= tokens - 1


def test_a_schema_holds_with_an_image(eyes):
    replies = eyes.chat(
        "qwen2vl", user(parts(plain("red"), "?")), guided_choice=["red", "blue"], n=3
    )
    assert {reply["text"] for reply in replies} <= {"red", "blue"}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("https://example.invalid/a.png", "send a data URL"),
        ("file:///a.png", "send a data URL"),
        ("a.png", "send a data URL"),
        ("data:image/png;base64,%%%", "not valid base64"),
        (b"plain text", "not a PNG, JPEG, WebP or GIF"),
        (saved(word("a"))[:200], "damaged"),
        (saved(plain("red"), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (png_of(12_000, 12_000), "120000000 pixels"),
        (png_of(1, 119_000_000), "a side may have 65535"),
        (png_of(10_900, 10_900), "reading it would take 476 MB, past the limit of 400 MB"),
    ],
    ids=range(10),
)
def test_what_is_no_picture_is_a_400_that_names_its_part(eyes, given, said):
    error = eyes.refused(
        "chat/completions", model="llama", messages=user(parts(plain("red"), given, "?"))
    )
    assert (said in error.message, error.param) == (True, "messages[0].content[1]")


def test_a_phones_photo_may_pass_the_limit_on_text_and_images_are_counted(eyes):
    large = saved(plain("red")) + bytes(18 * 2**20)
    assert look(eyes, "llama", user(parts(large, "?")))
    many = user(parts(*[plain("red")] * 101, "?"))
    assert "more than 100" in eyes.refused("chat/completions", model="llama", messages=many).message


def test_a_model_that_cannot_see_says_why(eyes, folder, tmp_path):
    cards = {
        card["id"]: card["capabilities"] for card in eyes.http.get("/v1/models").json()["data"]
    }
    assert cards.keys() == {*KINDS, "blind", "odd"}
    assert {name for name, own in cards.items() if "vision" in own} == set(KINDS)
    for model, said in (("blind", "cannot see"), ("odd", "for another model")):
        assert (
            said
            in eyes.refused(
                "chat/completions", model=model, messages=user(parts(plain("red"), "?"))
            ).message
        )
    assert "is a projector" in failure_line(
        cortexlite("serve", folder / "odd/mmproj-F32.gguf", "--port=0")
    )
    entry = (
        f"[models.{{}}]\nsource = '{folder}/odd/odd.gguf'\nprojector = "
        f"'{folder}/{{}}/mmproj-F32.gguf'\n"
    )
    (catalog := tmp_path / "models.toml").write_text(
        entry.format("right", "llama") + entry.format("wrong", "odd")
    )
    assert "for another model" in cortexlite("list", "--catalog", catalog).stdout
    (picture := tmp_path / "my picture.png").write_bytes(saved(plain("red")))
    result = cortexlite(
        "run",
        "right",
        "--catalog",
        catalog,
        "--max-tokens=1",
        "--verbose",
        f"'{picture}' ?",
        "--image",
        picture,
    )
    assert f"Prompt: {11 + 2 * 14 - 1} tokens" in result.stderr


def test_pull_brings_the_projector_and_rm_takes_it_with_the_last_file(hub, folder):
    files = {
        f"m-{quant}.gguf": (folder / "llama/llama.gguf").read_bytes() + quant.encode()
        for quant in ("Q8_0", "Q4_0")
    }
    projector = (folder / "llama/mmproj-F32.gguf").read_bytes()
    hub.repos["acme/m"] = files | {
        "mmproj-F32.gguf": projector,
        "mmproj-F16.gguf": projector + b"16",
    }
    for name in ("acme/m", "acme/m:Q8_0"):
        assert (
            "vision"
            in json.loads(cortexlite("pull", name, "--json", env=hub.env).stdout)["capabilities"]
        )
    assert [name for name, _ in hub.fetched] == ["mmproj-F16.gguf", "m-Q4_0.gguf", "m-Q8_0.gguf"]
    next(hub.cache.rglob("mmproj-F16.gguf")).unlink()
    assert "vision" in cortexlite("pull", "acme/m", "--json", env=hub.env).stdout
    for name, left in (("acme/m:Q8_0", 2), ("acme/m", 0)):
        cortexlite("rm", name, env=hub.env)
        assert len(list(hub.cache.rglob("*.gguf"))) == left
