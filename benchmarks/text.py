"""Natural text that needs no download: Python's own reference manual."""

import functools
from pydoc_data.topics import topics

CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def paragraphs():
    """Distinct ones, so that compression finds no more than it would in a real dataset."""
    found = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return [paragraph for paragraph in dict.fromkeys(found) if len(paragraph) > 60]


def conversations(turns=2):
    texts = paragraphs()
    for start in range(0, len(texts) - turns + 1, turns):
        yield [{"role": ("user", "assistant")[at % 2], "content": texts[start + at]} for at in range(turns)]
