"""Audio clips, and a tiny random model that hears."""

import base64
import io

import gguf
import numpy as np
import soundfile

from tests.kit import tiny

CELLS = 375  # for each 30 seconds


def tone(hertz=440, seconds=1.0, rate=16000, kind="WAV", channels=1, **options):
    """A file of a note that swells, over a quiet chord that fills the rest of the spectrum."""
    time = np.arange(round(seconds * rate)) / rate
    chord = sum(np.sin(2 * np.pi * note * time) for note in range(100, 3900, 170)) / 200
    wave = 0.5 * np.sin(2 * np.pi * hertz * time) * np.sin(3 * time) ** 2 + chord
    samples = np.repeat(np.round(wave * 32767).astype(np.int16)[:, None], channels, axis=1)
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind, **options)
    return file.getvalue()


def part(file):
    data = base64.b64encode(file).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def asking(*files):
    return [{"role": "user", "content": [*map(part, files), {"type": "text", "text": "What?"}]}]


def projector(path, width=64, kind="ultravox"):
    """Ultravox's kind: Whisper's encoder, whose frames are stacked four to a cell."""
    writer, random, inner, mels = gguf.GGUFWriter(path, "clip"), np.random.default_rng(0), 32, 80
    writer.add_bool("clip.has_audio_encoder", True)
    writer.add_string("clip.projector_type", kind)
    sizes = {"embedding_length": inner, "block_count": 1, "feed_forward_length": 48}
    sizes |= {"projection_dim": width, "attention.head_count": 1, "num_mel_bins": mels}
    for key, value in (sizes | {"projector.stack_factor": 4}).items():
        writer.add_uint32(f"clip.audio.{key}", value)
    writer.add_float32("clip.audio.attention.layer_norm_epsilon", 1e-5)
    biased = {f"a.blk.0.attn_{name}": (inner, inner) for name in ("q", "v", "out")}
    biased |= {"a.blk.0.ffn_up": (48, inner), "a.blk.0.ffn_down": (inner, 48)}
    biased |= dict.fromkeys(("a.blk.0.ln1", "a.blk.0.ln2", "a.post_ln"), (inner,))
    shapes = biased | {"a.blk.0.attn_k": (inner, inner), "a.position_embd": (1500, inner)}
    shapes |= {"mm.a.norm_pre": (4 * inner,), "mm.a.mlp.1": (128, 4 * inner)}
    shapes |= {"mm.a.norm_mid": (64,), "mm.a.mlp.2": (width, 64)}
    tensors = {f"{name}.bias": np.zeros(shape[0]) for name, shape in biased.items()}
    for name, shape in shapes.items():
        weight = random.normal(size=shape) / np.sqrt(shape[-1]) if shape[1:] else np.ones(shape)
        tensors[f"{name}.weight"] = weight
    for number, inputs in ((1, mels), (2, inner)):
        kernel = random.normal(size=(inner, inputs, 3)) / np.sqrt(inputs)
        writer.add_tensor(f"a.conv1d.{number}.weight", kernel.astype(np.float16))
        tensors[f"a.conv1d.{number}.bias"] = np.zeros((inner, 1))
    return tiny.finish(path, writer, tensors)


def hearing(folder, architecture="llama"):
    """A model with its projector beside it, in a folder of their own."""
    folder.mkdir(exist_ok=True)
    projector(folder / "mmproj-F32.gguf")
    return tiny.random_model(folder / f"{folder.name}.gguf", architecture)


# What is compared with llama-server. qwen2vl has four axes of positions, and lfm2 is a hybrid.
COMPARED_MODELS = ("llama", "qwen2vl", "lfm2")
COMPARED = {
    "WAV": lambda: [tone(seconds=20)],
    "stereo FLAC at 44.1 kHz": lambda: [tone(900, 20, 44100, "FLAC", channels=2)],
    "a long clip and a short one": lambda: [tone(300, 40), tone(2000, 0.5, 8000)],
}


def compared_request(files):
    letters = dict.fromkeys(map(str, range(ord("a"), ord("z") + 1)), 20)  # so that it is UTF-8
    body = {"messages": asking(*files), "max_tokens": 6, "temperature": 0, "logit_bias": letters}
    return body | {"logprobs": True, "top_logprobs": 3}


def scores(reply):
    """Each token's log-probability, and then those of its likeliest rivals."""
    (choice,) = reply["choices"]
    tokens = choice["logprobs"]["content"]
    return {
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "text": choice["message"]["content"],
        "logprobs": [round(one["logprob"], 4) for t in tokens for one in (t, *t["top_logprobs"])],
    }
