"""Writes a tokenizer.json as GGUF metadata, if llama.cpp has a tokenizer that behaves the same."""

from typing import Any

from gguf import GGUFWriter, TokenType

from cortexlite.models.gguf.convert.checkpoint import HubCheckpoint

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# (how a tokenizer splits text before merging, ignore_merges) -> llama.cpp's name for it
_PRE_TOKENIZERS = {
    (("bytes+regex",), False): "gpt-2",
    (("digits", "bytes+regex"), False): "smollm",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
    ((_CONTRACTIONS + r"\p{N}" + _REST, "bytes"), False): "qwen2",
}


def write_bpe(writer: GGUFWriter, checkpoint: HubCheckpoint) -> None:
    tokenizer = _read(checkpoint, "BPE")
    model = tokenizer["model"]
    splits = tuple(map(_describe_split, _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    pre = _PRE_TOKENIZERS.get((splits, bool(model.get("ignore_merges"))))
    if pre is None or tokenizer.get("normalizer") or model.get("byte_fallback"):
        raise checkpoint.refusal("its tokenizer is not a byte-level BPE of a known kind")
    tokens, types = _token_table(checkpoint, tokenizer)
    ids = {token: index for index, token in enumerate(tokens)}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])

    settings = checkpoint.json("tokenizer_config.json")
    for role, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
        named = settings.get(f"{role}_token")
        token = ids.get(named["content"] if isinstance(named, dict) else named or "")
        if token is not None:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)
    # For each item of the post-processor's template, whether it is a special token or the text.
    is_special = [
        "SpecialToken" in item
        for step in _steps(tokenizer.get("post_processor"), "processors")
        for item in step.get("single", [])
    ]
    writer.add_add_bos_token(bool(is_special) and is_special[0])
    writer.add_add_eos_token(bool(is_special) and is_special[-1])
    if template := checkpoint.chat_template:
        writer.add_chat_template(template)


def write_wordpiece(writer: GGUFWriter, checkpoint: HubCheckpoint) -> None:
    tokenizer = _read(checkpoint, "WordPiece")
    normalizer = tokenizer.get("normalizer") or {}
    if not (
        normalizer.get("type") == "BertNormalizer"
        and normalizer["clean_text"]
        and normalizer["handle_chinese_chars"]
        and tokenizer.get("pre_tokenizer") == {"type": "BertPreTokenizer"}
        and tokenizer["model"]["continuing_subword_prefix"] == "##"
    ):
        raise checkpoint.refusal("its tokenizer does not prepare text as BERT's does")
    tokens, types = _token_table(checkpoint, tokenizer)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [
            _mark_word_start(token) if kind == TokenType.NORMAL else token
            for token, kind in zip(tokens, types, strict=True)
        ]
    )
    writer.add_token_types(types)
    for key, spelling in (
        ("bos", "[CLS]"),
        ("seperator", "[SEP]"),  # GGUF's spelling
        ("unknown", "[UNK]"),
        ("padding", "[PAD]"),
        ("mask", "[MASK]"),
    ):
        if spelling not in tokens:
            raise checkpoint.refusal(f"its vocabulary has no {spelling}")
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", tokens.index(spelling))
    lowercase, strip = normalizer["lowercase"], normalizer["strip_accents"]
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", lowercase if strip is None else strip
    )


def _mark_word_start(token: str) -> str:
    """llama.cpp marks the pieces that start a word, where BERT marks those that continue one."""
    return token.removeprefix("##") if token.startswith("##") else "▁" + token


def _read(checkpoint: HubCheckpoint, kind: str) -> Any:
    tokenizer = checkpoint.json("tokenizer.json")
    if not tokenizer:
        raise checkpoint.refusal("it has no tokenizer.json")
    if tokenizer["model"].get("type") != kind:
        raise checkpoint.refusal(f"its tokenizer is {tokenizer['model'].get('type')}, not {kind}")
    return tokenizer


def _steps(stage: Any, key: str) -> list[Any]:
    """A tokenizer's stage is missing, or one step, or a sequence of steps under `key`."""
    return stage.get(key, [stage]) if stage else []


def _describe_split(step: Any) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes+regex" if step.get("use_regex", True) else "bytes"
        case {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated"}:
            return regex
    return "unknown"


def _token_table(checkpoint: HubCheckpoint, tokenizer: Any) -> tuple[list[str], list[TokenType]]:
    table = {i: (token, TokenType.NORMAL) for token, i in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        if added.get("lstrip") or added.get("rstrip") or added.get("single_word"):
            raise checkpoint.refusal(f"its token {added['content']} depends on the text around it")
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        table[added["id"]] = (added["content"], kind)
    size = checkpoint.config["vocab_size"]
    if max(table) >= size:
        raise checkpoint.refusal("its tokenizer has more tokens than its weights")
    rows = [table.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [token for token, _ in rows], [kind for _, kind in rows]
