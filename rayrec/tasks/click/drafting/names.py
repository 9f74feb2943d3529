"""What the name of a column suggests about its values."""

import re
from typing import Literal

from rayrec.inspection.wording import words_of

Hint = Literal["amount", "id"] | None

_ID_WORDS = (
    r"\w*(?<!pa)(?<!val)(?<!\bb)(?<!\bgr)ids?|code|key|hash|zip|zipcode|postcode|sku|type|kind|class|cate?|categor\w+|"
    r"group|segment|level|gender|sex|brand|user|item|customer|campaign|product|shop|store|country|city|region|"
    r"pos|position|slot|hour|weekday|dow|month|occupation|status|channel|version|tags?|sparse|idx|indexed|encoded"
)
_AMOUNT_WORDS = (
    r"counts?|cnt|n|num|total|sum|avg|mean|price|cost|amount|bid|age|year|years|days|hours|minutes|seconds|ms|"
    r"duration|length|len|size|width|height|weight|score|rate|ratio|rating|quantity|qty|income|clicks|views|dense|"
    r"visits|purchases|orders|impressions|likes|followers|numeric|numerical|continuous"
)
_TIME_WORDS = (
    r"time|timestamp|stamp|ts|date|datetime|dt|ds|day|hour|at|epoch|unix|utc|when|created|updated|millis|micros|nanos|"
    r"\w+(time|date|timestamp)"
)
_HISTORY_WORDS = r"hist|history|seq|sequence|recent|last|past|prev|previous|clicked|viewed|watched|seen|bought"
_OUTCOME_WORDS = (
    r"purchased?|bought|buy|converted|conversions?|conv|ordered|paid|cart|clicked|click|liked|shared|installed|"
    r"subscribed|dwell|revenue"
)
_EARLIER_WORDS = r"hist|history|recent|last|past|prev|previous|previously|prior|before|ever|user|avg|rate|total"
_USER_WORDS = r"users?|userid|uid|member|visitor"


def hint_of(name: str) -> Hint:
    """Whether a name suggests an amount or an id. The last telling word decides, as in `price_level` and `item_count`.

    Of a member such as `user.logins`, only its own name counts.
    """
    member = name.rpartition(".")[2].strip()
    if re.fullmatch(r"C\d+", member):  # as Criteo and Avazu name their columns, and many who follow them
        return "id"
    if re.fullmatch(r"I\d+|int(eger)?_?(feature_?)?\d+", member):
        return "amount"
    words = words_of(member) or words_of(name)
    if words and words[0] in ("n", "num", "total"):  # as in `num_items`
        return "amount"
    for word in reversed(words):
        if re.fullmatch(_AMOUNT_WORDS, word):
            return "amount"
        if re.fullmatch(_ID_WORDS, word):
            return "id"
    # Spark's StringIndexer is commonly given such a name for its output. A `price_index` has been taken for an amount.
    return "id" if len(words) > 1 and words[-1] == "index" else None


def is_a_time(name: str) -> bool:
    return _has_word(name, _TIME_WORDS) and words_of(name)[-1] != "id"


def is_a_history(name: str) -> bool:
    return _has_word(name, _HISTORY_WORDS)


def is_an_outcome(name: str) -> bool:
    """Whether a name suggests something that the user did after this impression, and not before it."""
    return _has_word(name, _OUTCOME_WORDS) and not _has_word(name, _EARLIER_WORDS)


def is_a_user(name: str) -> bool:
    return re.fullmatch(f"({_USER_WORDS})( id)?", " ".join(words_of(name))) is not None


def _has_word(name: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words_of(name))
