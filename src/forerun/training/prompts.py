"""The starts of the prompts that the target writes for itself, inside a user's turn."""

import random
from dataclasses import dataclass

_QUESTIONS = (
    *("What", "What is", "What are", "Why", "Why do", "How", "How do I", "How many", "How does"),
    *("Who", "Who was", "When did", "Where", "Which", "Can you", "Could you help me", "Is it"),
    *("Write a", "Write a short story about", "Write an email to", "Write a blog post about"),
    *("Explain", "Describe", "Compare", "List", "Suggest", "Give me", "Tell me about", "Imagine"),
    *("I", "I am", "I have", "I need", "My", "Pretend that you are", "Create a", "Rewrite this:"),
    *("Write a Python function that", "Solve", "Calculate", "If", "A", "There are", "A shop sells"),
    *("Anna has", "A farmer", "Tom buys", "Each", "The", "In", "Translate into English:"),
)
# Replies to a text quote it, and a head learns from them to copy.
_TEXTS = (
    *("News: ", "News: The", "News: A", "News: Police", "News: Scientists", "Report: The"),
    *("Article: The", "Article: In 19", "Article: In 20", "Article: When", "Story: When"),
    *("Encyclopedia: The", "Biography: Born in", "Sports: The", "Review: The", "Email: Dear"),
)
_TASKS = (
    *("Summarize this.", "Summarize this text in a few sentences.", "What are the main points?"),
    *("Who or what is this about?", "What happened, according to the text?", "Rewrite this."),
    *("List the facts in this text.", "Correct any mistakes in this text.", "Explain this text."),
)
_TEXT_SHARE = 0.25
_QUESTION_TOKENS = 80
_TEXT_TOKENS = 60, 260


@dataclass(frozen=True)
class Opening:
    start: str
    max_tokens: int
    task: str = ""  # follows a text, which goes on for all of `max_tokens`

    @classmethod
    def draw(cls, source: random.Random) -> "Opening":
        if source.random() >= _TEXT_SHARE:
            return cls(source.choice(_QUESTIONS), _QUESTION_TOKENS)
        start = source.choice(_TEXTS).rstrip()
        return cls(start, source.randint(*_TEXT_TOKENS), source.choice(_TASKS))

    def prompt(self, written: str) -> str:
        if not self.task:
            return self.start + written
        sentences, stop, _ = written.rpartition(".")
        return f"{self.start}{sentences + stop or written}\n\n{self.task}"
