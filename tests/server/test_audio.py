"""Audio, on a tiny random model. No model that hears has been run with real weights."""

import io
import json
import struct

import numpy as np
import pytest
import soundfile

from cortexlite.ipc import limits
from tests.kit import audio, images, tiny
from tests.kit.audio import CELLS, asking, tone
from tests.kit.server import ROOT, Running, error_of, user

REFERENCE = json.loads((ROOT / "tests/audio-reference.json").read_text("utf-8"))
SCRIPT = ["Hello", " w", "örld."]


@pytest.fixture(scope="module")
def ears(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ears")
    for architecture in audio.COMPARED_MODELS:
        audio.hearing(folder / architecture, architecture)
    audio.projector(audio.hearing(folder / "live").with_name("mmproj-F32.gguf"), kind="voxtral_rt")
    tiny.seeing(folder / "eyes")
    tiny.random_model(folder / "deaf.gguf")
    names_language = {"tokenizer.chat_template": "{# <asr_text> #}" + tiny.TEMPLATE}
    for name, script, metadata in (
        ("scribe", SCRIPT, None),
        ("terse", SCRIPT, None),
        ("linguist", ["language", " English", "<asr_text>", *SCRIPT], names_language),
    ):
        (folder / name).mkdir()
        audio.projector(folder / name / "mmproj-F32.gguf", width=320)
        tiny.scripted(folder / name / f"{name}.gguf", script, ["<asr_text>"], metadata)
    (catalog := folder / "models.toml").write_text("[models.terse]\nsource='terse'\nmax_tokens=2")
    with Running("--models-dir", folder, "--catalog", catalog, "@installed") as server:
        yield server


def ask(server, *files, model="llama"):
    return server.ask("chat/completions", model=model, **audio.compared_request(files))


def heard(server, file):
    return np.array(audio.scores(ask(server, file))["logprobs"][1:4])


@pytest.mark.parametrize("model", audio.COMPARED_MODELS)
@pytest.mark.parametrize("clips", audio.COMPARED)
def test_logprobs_equal_llama_servers_cold_and_from_the_cache(ears, model, clips):
    expected = REFERENCE[f"{model}, {clips}"]
    for is_cached in (False, True):
        reply = ask(ears, *audio.COMPARED[clips](), model=model)
        close = pytest.approx(expected["logprobs"], abs=0.01)
        assert audio.scores(reply) == expected | {"logprobs": close}
        assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"] > CELLS) == is_cached


@pytest.mark.parametrize(
    "options",
    [
        *({"rate": rate} for rate in (22050, 48000, 96000)),
        {"rate": 44100, "channels": 2, "subtype": "PCM_24"},
        {"kind": "WAVEX", "channels": 2},
        {"kind": "FLAC", "rate": 32000},
    ],
    ids=str,
)
def test_a_sound_is_much_the_same_in_any_lossless_format_and_at_any_rate(ears, options):
    plain, other_note = heard(ears, tone(440, 29)), heard(ears, tone(3000, 29))
    distance = np.abs(heard(ears, tone(440, 29, **options)) - plain).max()
    assert distance < np.abs(other_note - plain).max() / 2


@pytest.mark.parametrize(("rate", "channels"), [(44100, 2), (24000, 1)])
def test_an_mp3_is_heard_at_its_own_length(ears, rate, channels):
    short, other, long = (
        audio.scores(ask(ears, tone(hertz, seconds, rate, "MP3", channels)))
        for hertz, seconds in ((440, 28), (3000, 28), (440, 31))
    )
    assert long["prompt_tokens"] - short["prompt_tokens"] == CELLS < short["prompt_tokens"]
    assert short["logprobs"] != other["logprobs"]


def test_a_wav_that_was_piped_out_of_a_recorder_has_no_sizes_and_is_whole(ears):
    piped = bytearray(file := tone(500, 3))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert heard(ears, bytes(piped)) == pytest.approx(heard(ears, file), abs=1e-4)


def test_responses_take_audio_and_keep_it(ears):
    content = [audio.part(tone(700)), {"type": "input_text", "text": "What?"}]
    body = {"model": "llama", "max_output_tokens": 1}
    first = ears.ask("responses", input=user(content), **body)
    assert first["usage"]["input_tokens"] == ask(ears, tone(700))["usage"]["prompt_tokens"]
    second = ears.ask("responses", input="And?", previous_response_id=first["id"], **body)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > CELLS


@pytest.mark.parametrize("model", ["scribe", "linguist"])
def test_the_openai_client_transcribes(ears, model):
    def create(**options):
        file = ("talk.mp3", tone(kind="MP3"))
        return ears.openai.audio.transcriptions.create(model=model, file=file, **options)

    whole = create(include=["logprobs"])
    assert whole.text == "Hello wörld." and [one.token for one in whole.logprobs] == SCRIPT
    assert create(response_format="text") == "Hello wörld.\n"
    *deltas, done = create(stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert "".join(event.delta for event in deltas) == done.text == whole.text
    assert (done.type, done.usage.input_tokens) == (
        "transcript.text.done",
        whole.usage.input_tokens,
    )
    hinted = create(language="en", prompt="Büro", keywords=["GGUF", "KV"], chunking_strategy="auto")
    hints = " (language: en) (context: Büro) (keywords: GGUF, KV)"
    assert hinted.usage.input_tokens == whole.usage.input_tokens + len(hints.encode())


def form(server, file=None, **fields):
    files = {"file": ("a.wav", tone() if file is None else file)}
    return server.http.post(
        "/v1/audio/transcriptions", data={"model": "scribe"} | fields, files=files
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": "srt"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"temperature": "hot"}, "temperature"),
        ({"model": ""}, "model"),
        ({"model": "terse"}, "file"),  # its transcript would be cut
    ],
    ids=str,
)
def test_a_transcription_that_cannot_be_as_asked_is_refused(ears, fields, param):
    assert error_of(form(ears, **fields)).param == param


def test_a_body_that_is_no_form_with_a_file_says_how_to_send_one(ears):
    assert "multipart/form-data" in ears.refused("audio/transcriptions", model="scribe").message
    named = {"model": (None, "scribe"), "file": (None, "talk.wav")}
    assert "file=@" in error_of(ears.http.post("/audio/transcriptions", files=named)).message
    headers = {"content-type": "multipart/form-data; boundary=x"}
    cut = ears.http.post("/audio/transcriptions", content=b"--x\r\nbad", headers=headers)
    assert "not a valid form" in error_of(cut).message


def silence(seconds):
    soundfile.write(file := io.BytesIO(), np.zeros(1000 * seconds, np.int16), 1000, format="FLAC")
    return file.getvalue()


BAD = {
    "an image": (images.saved(images.plain("red")), "not WAV, MP3 or FLAC"),
    "Ogg": (tone(kind="OGG"), "not WAV, MP3 or FLAC"),
    "nothing": (b"", "not WAV, MP3 or FLAC"),
    "tags alone": (b"ID3" + bytes(500), "not WAV, MP3 or FLAC"),
    "a rate of 0": (tone()[:24] + struct.pack("<I", 0) + tone()[28:], "is damaged"),
    "a header alone": (tone()[:44], "is empty"),
    "a click": (tone(seconds=0.01), "shorter than 0.1 seconds"),
    "too long": (silence(limits.AUDIO_SECONDS + 1), "past the limit of 1800"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_audio_is_refused_with_its_cause(ears, name):
    file, cause = BAD[name]
    refusal = error_of(form(ears, file))
    assert cause in refusal.message and (refusal.param, refusal.code) == ("file", "invalid_audio")
    assert "ended with" not in ears.log


def test_the_limit_counts_all_of_a_requests_clips(ears):
    refusal = ears.refused("chat/completions", model="llama", messages=asking(*[silence(700)] * 3))
    assert refusal.param == "messages[0].content[2]" and "2100 seconds" in refusal.message


def test_a_model_says_what_it_cannot_take(ears):
    for model in ("deaf", "eyes", "live"):
        assert f"{model} cannot hear" in error_of(form(ears, model=model)).message
        assert "audio" not in ears.card(model)["capabilities"]
    assert ears.card("llama")["capabilities"] == ["completion", "chat", "tools", "audio"]
    assert ears.http.get("/props?model=llama").json()["modalities"] == {
        "vision": False,
        "audio": True,
    }
    picture = user(images.parts(images.plain("red"), "What?"))
    assert "cannot see" in ears.refused("chat/completions", model="llama", messages=picture).message
    result = [*user("Listen."), {"role": "tool", "content": [audio.part(tone())]}]
    assert "[Audio, which this model cannot hear.]" in ears.prompt_of("eyes", result)
