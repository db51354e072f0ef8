"""The three kinds of training example, and the spellings of each in a JSON record."""

from dataclasses import dataclass

from overspill import ConfigError

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    "tool": "tool",
}


@dataclass(frozen=True)
class Text:
    """A document, or a piece of one that is too long to hold."""

    text: str
    last: bool = True


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    trained: bool = False


@dataclass(frozen=True)
class Chat:
    messages: tuple[Message, ...]


Example = Text | Pair | Chat


def parse_example(record: object) -> Example | None:
    """Returns None for a blank text or answer: public data sets have many. Raises ConfigError."""
    fields = _Fields(record, "a record")
    # Data sets often add a "text" that merely joins the other fields, so it comes last.
    if fields.find("messages", "conversations", "conversation"):
        messages = fields.messages("messages", "conversations", "conversation")
        return _chat(_system_message(fields) + messages)
    if fields.find("instruction"):
        return _instruction(fields)
    halves = [fields.find("prompt"), fields.find("completion", "response")]
    if all(halves) or (any(halves) and not fields.find("text")):
        return _pair(fields)
    if fields.find("text"):
        return Text(fields.string("text")) if fields.string("text").strip() else None
    raise ConfigError(
        f'the record has {fields.describe()}. Give it "text", or "prompt" and "completion", or '
        '"messages".'
    )


def _pair(fields: "_Fields") -> Pair | Chat | None:
    if isinstance(fields.value("prompt"), list):
        context = [Message(turn.role, turn.content) for turn in fields.messages("prompt")]
        return _chat(context + fields.messages("completion", "response"))
    pair = Pair(fields.string("prompt"), fields.string("completion", "response"))
    return pair if pair.completion.strip() else None


def _instruction(fields: "_Fields") -> Chat | None:
    request = fields.string("instruction")
    if fields.find("input", "context") and fields.string("input", "context").strip():
        request += "\n\n" + fields.string("input", "context")
    answer = fields.string("output", "response")
    turns = [Message("user", request), Message("assistant", answer, bool(answer.strip()))]
    return _chat(_system_message(fields) + turns)


def _system_message(fields: "_Fields") -> list[Message]:
    content = fields.string("system") if fields.find("system") else ""
    return [Message("system", content)] if content.strip() else []


def _chat(messages: list[Message]) -> Chat | None:
    # An opening greeting answers nothing, so it is only context.
    answers = [message for message in messages[1:] if message.role == "assistant"]
    if not answers:
        raise ConfigError('the chat has no "assistant" reply to learn from. Add one, or remove it.')
    return Chat(tuple(messages)) if any(answer.trained for answer in answers) else None


def _message(record: object) -> Message:
    fields = _Fields(record, "a message")
    name = fields.string("role", "from")
    role = _ROLES.get(name.strip().lower())
    if role is None:
        raise ConfigError(f'{name[:40]!r} is not a role. Use "system", "user" or "assistant".')
    if fields.find("tool_calls") and fields.value("tool_calls"):
        raise ConfigError('"tool_calls" cannot be trained. Write the calls as text in "content".')
    parts = fields.value("content", "value")
    if isinstance(parts, list):
        content = "".join(_Fields(part, "a part of a message").string("text") for part in parts)
    else:
        content = fields.string("content", "value")
    muted = fields.find("weight") is not None and fields.value("weight") == 0
    return Message(role, content, role == "assistant" and bool(content.strip()) and not muted)


class _Fields:
    """A JSON object whose keys may be in any letter case. Each lookup takes a key's spellings.

    Null counts as absent, because tables exported as JSON give every row every column.
    """

    def __init__(self, record: object, what: str) -> None:
        if not isinstance(record, dict):
            raise ConfigError(f"{what} is {_kind(record)}. Write it as an object, in {{ and }}.")
        self._what = what
        self._record = record
        self._keys: dict[str, list[str]] = {}
        for key, value in record.items():
            if value is not None:
                self._keys.setdefault(key.strip().lower(), []).append(key)

    def describe(self) -> str:
        keys = [
            f'"{key[:40]}"' + (" (null)" if value is None else "")
            for key, value in list(self._record.items())[:8]
        ]
        return f"only {', '.join(keys)}" if keys else "no keys"

    def find(self, *names: str) -> str | None:
        keys = next((self._keys[name] for name in names if name in self._keys), None)
        if keys and len(keys) > 1:
            raise ConfigError(f'{self._what} has both "{keys[0]}" and "{keys[1]}". Remove one.')
        return keys[0] if keys else None

    def value(self, *names: str) -> object:
        key = self.find(*names)
        if key is None:
            raise ConfigError(f'{self._what} has {self.describe()}. Give it "{names[0]}".')
        return self._record[key]

    def string(self, *names: str) -> str:
        value = self.value(*names)
        if not isinstance(value, str):
            raise ConfigError(f'"{self.find(*names)}" is {_kind(value)}. Make it a string.')
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ConfigError(
                f'"{self.find(*names)}" holds half of a character, {value[error.start]!a}. '
                "Remove it."
            ) from None
        return value

    def messages(self, *names: str) -> list[Message]:
        value = self.value(*names)
        if not isinstance(value, list):
            raise ConfigError(
                f'"{self.find(*names)}" is {_kind(value)}. Make it a list of '
                '{"role": ..., "content": ...}.'
            )
        return [_message(item) for item in value]


def _kind(value: object) -> str:
    kinds = {str: "a string", list: "a list", dict: "an object", bool: "true or false"}
    return "null" if value is None else kinds.get(type(value), "a number")
