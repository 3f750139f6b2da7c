"""OpenAI's messages, as the library takes them."""

from forerun.server.protocol import Json, Message, text_of
from forerun.server.tools import Toolbox
from forerun.tokenizer.messages import Messages, checked_messages, tools_in_words


def for_template(messages: list[Message], toolbox: Toolbox) -> Messages:
    """A model that is to write our form of call must see its past calls in that form too."""
    converted = [_converted(message) for message in messages]
    return converted if toolbox.form.in_template else tools_in_words(checked_messages(converted))


def _converted(message: Message) -> Json:
    role = "system" if message.role == "developer" else message.role
    fields = message.model_dump(exclude_none=True, exclude={"content"})
    return fields | {"role": role, "content": text_of(message.content)}
