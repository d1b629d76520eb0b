"""Reading the names of cards and architectures, as people type them and as drivers report them."""

import re

# By preset, patterns over names in lower case, without separators, maker or packaging.
_CHIPS = {
    "volta": r"volta|v100s?|titanv|sm7[02]",
    "turing": r"turing|t4g?|rtx20[678]0(ti|super)?|titanrtx|quadrortx[34568]000|sm75",
    "ampere": r"ampere|a(2|10g?|16|30|40|100|800)|rtx30[5-9]0(ti)?|(rtx)?a[1-6][05]00|rtxa[45]00|sm8[067]",
    "ada": r"ada|(ada)?lovelace|l(4|20|40s?)|rtx40[5-9]0(ti|d)?(super)?|rtx[2-6](000|500|880)(sff)?ada|sm89",
    "hopper": r"hopper|h(20(3e)?|100|200|800)|gh200|sm90a?",
    "blackwell": r"blackwell|g?b[123]00|sm10[03][af]?",
    "rtx-blackwell": r"rtxblackwell|rtx50[5-9]0(ti|d|dv2)?|(rtx)?pro[2-6][05]00(blackwell)?|gb10|sm12[01][af]?",
    "cdna1": r"cdna1|mi100|gfx908",
    "cdna2": r"cdna2|mi210|mi250x?(/mi250)?|gfx90a",
    "cdna3": r"cdna3|mi30[08][ax]?|mi325x?|gfx942",
}
# Words that leave the card the same, and words that may change its number of multiprocessors but not its chip.
_SAME_CARD = re.compile(r"\b(nvidia|geforce|tesla|amd|instinct|sxm\d?|oam|\d+ ?gb|\d+g(?= hbm)|hbm\de?|gpu)\b")
_SAME_CHIP = re.compile(
    r"\b(pcie|nvl|laptop|generation|server|workstation|edition|(with )?max q( design)?|vf|mig .*)\b"
)


def architecture_of(name: str) -> str | None:
    """The name of the preset for this card, architecture or compilation target."""
    chip = _SAME_CHIP.sub("", _words(name)).replace(" ", "")
    return next((preset for preset, pattern in _CHIPS.items() if re.fullmatch(pattern, chip)), None)


def card_of(name: str) -> str | None:
    """One spelling for all the names of a card, or None where `name` is only that of an architecture."""
    card = _words(name).replace(" ", "")
    return card if re.search(r"\d", card) and not card.startswith(("sm", "cdna", "gfx")) else None


def _words(name: str) -> str:
    words = re.sub(r"[-_.\s]+", " ", name.lower().partition(":")[0])  # ROCm lists a target's features after colons
    return _SAME_CARD.sub("", re.sub(r"(?<=\d)(?=sxm|pcie|nvl)", " ", words.replace("compute", "sm")))
