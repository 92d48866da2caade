"""A thinking block's signature. Nothing is signed, but it can carry thinking that is not shown."""

import base64

UNSIGNED = "unsigned"  # some clients drop a thinking block that has no signature
_PREFIX = "thinking:"


def signature_holding(thinking: str) -> str:
    return _PREFIX + base64.b64encode(thinking.encode()).decode()


def thinking_in(signature: str | None) -> str:
    """The thinking that a signature holds. One of Anthropic's own holds none that we can read."""
    if not signature or not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
