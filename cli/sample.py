"""Real English of mixed length with nothing to download: the language reference in pydoc."""

import itertools
import random
import re
from pydoc_data.topics import topics


def sentences(count: int) -> list[str]:
    """Prose sentences of 3 to 100 words, shuffled the same way each time. Code is left out."""
    found: dict[str, None] = {}
    for paragraph in "\n\n".join(topics.values()).split("\n\n"):
        if not re.search(r"::=|>>>|[=*|+-]{3}|^\s", paragraph):
            for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join(paragraph.split())):
                if 3 <= len(sentence.split()) <= 100:
                    found[sentence] = None
    shuffled = random.Random(0).sample(list(found), len(found))
    return list(itertools.islice(itertools.cycle(shuffled), count))
