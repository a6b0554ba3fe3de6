"""Train flags, the keys that say whether a row or a turn is trained, and their values."""

import re
import unicodedata
from functools import lru_cache

from gradgate.formats.row import Object, RowError, excerpt, fold

TRAIN_FLAGS = ("weight", "loss_weight", "loss_mask", "step_loss_mask", "loss", "train", "training")

# A spreadsheet saves its TRUE and FALSE in its user's language.
_TRUE = "true t yes y on wahr vrai verdadero verdadeiro vero waar sant sand sann tosi igaz prawda"
_FALSE = "false f no n off falsch faux falso onwaar falskt falsk usann epätosi hamis fałsz"
_SPELLINGS = {
    **dict.fromkeys([*_TRUE.split(), "pravda", "истина"], True),
    **dict.fromkeys([*_FALSE.split(), "nepravda", "ложь"], False),
}
_LONGEST = 100  # characters in a spelling, with the spaces that pad it
_NUMBER = re.compile(r"[-+]?(0*(?P<one>1)|0+|(?=[.,]0))([.,]0*)?(e[-+]?0+)?")
_WORD = re.compile(r"[A-Z]+(?![^\W\d_A-Z])|[A-Z]?[^\W\d_A-Z]+")  # of any alphabet
_MASK = re.compile(r"(un|loss)?(mask(s|ed)?|weight(s|ed)?)|loss")
_PERHAPS_MASK = re.compile(r"train(ed|ing|able)?|ignored?|skip(ped)?|learn|supervised?|excluded?")


def parse_bool(value: object) -> bool | None:
    """The value as true or false, or None if it is neither."""
    if isinstance(value, int | float):
        return bool(value) if value in (0, 1) else None
    if not isinstance(value, str) or len(value) > _LONGEST:
        return None
    text = fold(unicodedata.normalize("NFKC", value)).strip("'\"").removesuffix(".")
    if number := _NUMBER.fullmatch(text):
        return parse_bool(-1 if text[0] == "-" else 1) if number["one"] else False
    return _SPELLINGS.get(text)


def is_blank(value: object) -> bool:
    """Whether the value stands for a missing key, as a null or an empty cell does."""
    return not value.strip() if isinstance(value, str) else value in (None, [])


def should_train(found: Object) -> bool | None:
    """Whether all train flags of a row or a turn are true, or None if it has none."""
    states = {key: parse_bool(found[key]) for key in TRAIN_FLAGS if not is_blank(found.get(key))}
    for key, state in states.items():
        if state is None:
            raise RowError(f'"{key}" is {excerpt(found[key])}, but it can only be 0 or 1')
    return all(states.values()) if states else None


def refuse_unknown_masks(found: Object) -> None:
    """Refuse a key that looks like a mask. Trainers differ in whether 1 trains or hides a turn."""
    for key, value in found.items():
        words = words_of(key)
        is_text = isinstance(value, str) and parse_bool(value) is None
        looks_so = any(map(_MASK.fullmatch, words)) or (
            not is_text and any(map(_PERHAPS_MASK.fullmatch, words))
        )
        if looks_so and key not in TRAIN_FLAGS and not is_blank(value):
            raise RowError(
                f"{excerpt(key)} looks like a mask or a weight, but is not a known one; remove "
                'it, and give "weight": 0 to the replies that are not to be trained'
            )


@lru_cache(maxsize=1024)
def words_of(key: str) -> tuple[str, ...]:
    """The words of a name such as loss_mask, lossMask or "Loss mask 2", in lower case."""
    return tuple(map(str.lower, _WORD.findall(key[:100])))
