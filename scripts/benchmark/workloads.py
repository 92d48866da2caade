"""The workloads. Each returns seconds for each line of its docstring."""

import base64
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import httpx2
import texts
from PIL import Image, ImageDraw

# Servers' defaults differ, so every setting is given. Without ignore_eos the work would differ too.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "ignore_eos": True}
# A connection that is kept may be closed by its server just as a request goes out on it.
CLIENT = httpx2.Client(timeout=1800, trust_env=False, headers={"connection": "close"})
TICKET = {
    "category": {"enum": ["billing", "technical_problem", "account_access", "shipping"]},
    "priority": {"enum": ["low", "medium", "high"]},
    "customer_sentiment": {"enum": ["positive", "neutral", "negative"]},
    "needs_follow_up": {"type": "boolean"},
    "contains_personal_data": {"type": "boolean"},
    "refund_requested": {"type": "boolean"},
}


@dataclass
class Target:
    name: str
    url: str
    embedding_url: str
    model: str
    embedding_model: str

    def post(self, path, **body):
        reply = CLIENT.post(f"{self.url}/v1/{path}", json={"model": self.model, **body})
        return reply.raise_for_status().json()

    def chat(self, text, system=None, **body):
        return self.post("chat/completions", messages=messages(text, system), **body)

    def stream(self, text, **body):
        """The arrival time of each piece of text."""
        body |= {"model": self.model, "messages": messages(text), "stream": True}
        with CLIENT.stream("POST", f"{self.url}/v1/chat/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    choices = json.loads(line[6:])["choices"]
                    if choices and choices[0]["delta"].get("content"):
                        yield time.perf_counter()


def messages(text, system=None):
    return [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": text}
    ]


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def together(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


def story(random):
    return f"Write a long story that begins: {texts.sentence(random)}"


def stream(target, random, scale):
    """One streamed reply of 192 tokens"""
    return timed(lambda: list(target.stream(story(random), max_tokens=192 * scale, **SAMPLING)))


def choices(target, random, scale, n=8):
    """n=8, 32 tokens each, on a new 600-token prompt"""
    text = texts.passage(random, 560) + " What happens next?"

    def ask(count):
        reply = target.chat(text, n=count, max_tokens=32, **SAMPLING)
        assert len(reply["choices"]) == count, f"{target.name} ignores n"

    try:
        return timed(lambda: ask(n * scale))
    except httpx2.HTTPStatusError:  # a server that refuses this n gets a request for each choice
        return timed(lambda: together(ask, [1] * n * scale))


def one_choice(target, random, scale):
    """n=1 on such a prompt"""
    return choices(target, random, scale, n=1)


def prompt_list(target, random, scale):
    """16 short prompts in a list, 32 tokens each"""
    prompts = [texts.sentence(random) for _ in range(16 * scale)]
    return timed(lambda: target.post("completions", prompt=prompts, max_tokens=32, **SAMPLING))


def shared_prefix(target, random, scale):
    """8 clients sharing a new 1,000-token system prompt"""
    system = texts.passage(random, 1000)
    questions = [f"What about the {random.choice(texts.NOUNS)}?" for _ in range(8 * scale)]
    return timed(
        lambda: together(lambda q: target.chat(q, system, max_tokens=32, **SAMPLING), questions)
    )


def rewrite(target, random, scale):
    """A greedy rewrite that mostly copies a function"""
    code = texts.function(random, 14 * scale)
    head = code.partition("\n")[0].replace("update_", "refresh_")
    # It ends before the newline, which a tokenizer joins to the indent. Else little is copied.
    prompt = f"{code}\n\n\n# The same function, with a clearer name:\n{head}"
    greedy = {"temperature": 0, "ignore_eos": True, "max_tokens": 160 * scale}
    return timed(lambda: target.post("completions", prompt=prompt, **greedy))


def embed(target, random, scale):
    """192 passages of mixed length, embedded"""
    inputs = [texts.passage(random, random.randrange(10, 160)) for _ in range(192 * scale)]
    body = {"model": target.embedding_model, "input": inputs, "encoding_format": "base64"}
    url = f"{target.embedding_url}/v1/embeddings"
    return timed(lambda: CLIENT.post(url, json=body).raise_for_status())


def structured(target, random, scale):
    """A six-field JSON object, four in turn"""
    schema = {"type": "object", "properties": TICKET, "required": list(TICKET)}
    named = {"name": "ticket", "schema": schema | {"additionalProperties": False}}
    output = {"type": "json_schema", "json_schema": named}

    def classify():
        text = f"Classify this ticket as JSON: {texts.passage(random, 20)}"
        reply = target.chat(text, response_format=output, temperature=0, max_tokens=256)
        assert json.loads(reply["choices"][0]["message"]["content"]).keys() == TICKET.keys()

    return timed(lambda: [classify() for _ in range(4 * scale)])


def first_token(target, text):
    start = time.perf_counter()
    first, *_ = target.stream(text, max_tokens=4, **SAMPLING)
    return first - start


def cold_start(target, random, scale):
    """First token, new 600-token prompt"""
    return first_token(target, texts.passage(random, 560 * scale))


def cached_start(target, random, scale):
    """First token, that prompt with a new question"""
    text = texts.passage(random, 560 * scale)
    first_token(target, f"{text} Who is there?")
    return first_token(target, f"{text} What happens next?")


def long_prompt(target, random, scale):
    """First token of a 4,000-token prompt
    One stream of 128 tokens after that prompt"""
    start = time.perf_counter()
    text = f"{texts.passage(random, 3950 * scale)} {story(random)}"
    first, *_ = target.stream(text, max_tokens=128, **SAMPLING)
    return first - start, time.perf_counter() - first


def longest_gap(target, random, scale):
    """Longest gap in a stream as a 4,000-token prompt arrives"""
    arrivals = target.stream(story(random), max_tokens=2000, **SAMPLING)
    times = [next(arrivals)]
    text = texts.passage(random, 3960)
    intruder = threading.Thread(target=lambda: target.chat(text, max_tokens=1))
    intruder.start()
    for arrival in arrivals:
        times.append(arrival)
        if not intruder.is_alive():
            break
    arrivals.close()
    intruder.join()
    return max(later - earlier for earlier, later in pairwise(times))


def greedy_code(target, random, scale):
    """160 tokens of greedy code"""
    task = f"Write a Python class that {random.choice(texts.PROGRAMS)}, with docstrings."
    return timed(lambda: target.chat(task, max_tokens=160 * scale, temperature=0, ignore_eos=True))


def greedy_pair(target, random, scale):
    """Two requests at once, each for 80 tokens of greedy code"""
    tasks = [f"Write a Python class that {task}." for task in random.sample(texts.PROGRAMS, 2)]
    greedy = {"max_tokens": 80 * scale, "temperature": 0, "ignore_eos": True}
    return timed(lambda: together(lambda task: target.chat(task, **greedy), tasks))


def sampled_prose(target, random, scale):
    """160 tokens of sampled prose"""
    return timed(lambda: target.chat(story(random), max_tokens=160 * scale, **SAMPLING))


def image(target, random, scale):
    """First token on a new picture
    First token of a second question about it"""
    picture = Image.new("RGB", (512, 256), tuple(random.randrange(128, 256) for _ in "rgb"))
    ImageDraw.Draw(picture).text((40, 80), random.choice(texts.NOUNS), "black", font_size=90)
    picture.save(file := io.BytesIO(), "PNG")
    url = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    return [
        first_token(
            target, [{"type": "image_url", "image_url": url}, {"type": "text", "text": text}]
        )
        for text in ("What is written here?", "What colour is the background?")
    ]


OTHER_MODELS = [greedy_code, greedy_pair, sampled_prose, image]  # for a draft model, or images
THROUGHPUT = [stream, choices, prompt_list, shared_prefix, rewrite, embed, structured, long_prompt]
LATENCY = [one_choice, cold_start, cached_start, longest_gap]
