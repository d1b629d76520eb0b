"""Reading the names of cards and architectures, as people type them and as drivers report them."""

import re

# By preset, patterns over names in lower case, without separators, maker or packaging.
_ARCHITECTURES = {
    "volta": r"volta|sm7[02]",
    "turing": r"turing|sm75",
    "ampere": r"ampere|sm8[067]",
    "ada": r"ada|(ada)?lovelace|sm89",
    "hopper": r"hopper|sm90a?",
    "blackwell": r"blackwell|sm(10[013]|110)[af]?",
    "rtx-blackwell": r"rtxblackwell|sm12[01][af]?",
    "cdna1": r"cdna1|gfx908",
    "cdna2": r"cdna2|gfx90a",
    "cdna3": r"cdna3|gfx942",
}
# The RTX 2050 and the RTX 3050 A have a newer chip than their numbers suggest. A bare "RTX 6000" could be any of three.
_CHIPS = {
    "volta": r"v100s?|(quadro)?gv100|titanv|pg50[03]216|xavier",
    "turing": r"t(4g?|10)|rtx20[678]0(ti|super)?|titanrtx|(quadro|grid)rtx[3-6]000|(quadro)?rtx8000|cmp[45]0hx",
    "ampere": (
        r"a(2|10[gm]?|16|30x?|40|100x?|x?800)|(a100)?pg50[69]2\d\d|rtx2050|rtx30[5-9]0(ti)?|(rtx)?a[1-6][05]00"
        r"|rtxa[45]00|cmp(70|90|170)hx|orin"
    ),
    "ada": r"l(2|4|20|40[gs]?)|rtx3050a|rtx40[5-9]0(ti|d)?(super)?|rtx(500|[1-6][05]00e?|5880)ada",
    "hopper": r"h(20(3e)?|100|200|800)|gh200",
    "blackwell": r"g?b[123]00|thor",
    "rtx-blackwell": r"rtx50[5-9]0(ti|d|dv2)?|(rtx)?pro(500|[1-6][05]00d?)|rtx6000d|gb10",
    "cdna1": r"mi100",
    "cdna2": r"mi210|mi250x?(/mi250)?",
    "cdna3": r"mi30[08][ax]?|mi325x?",
}
# Words that leave the card the same, and words that may change its number of multiprocessors but not its chip.
_SAME_CARD = re.compile(
    r"\b(nvidia|geforce|tesla|jetson|tegra|nvgpu|amd|(radeon )?instinct|accelerator|(tensor core )?gpu"
    r"|generation|edition|sxm\d?|oam|dgxs|ac|pc|active|hbm\de?)\b|(?<=00 )blackwell|(?<=00d )blackwell"
)
_SAME_CHIP = re.compile(
    r"\b(pcie|nvl\d*|cnx|fhhl|ls|sff|oem|laptop|embedded|server|workstation|(with )?max q( design)?|dc|vf|hf"
    r"|agx|nx|nano|mig .*)\b"
)
_MEMORY = re.compile(r"\b(\d+)( ?gb|g(?= hbm))\b")
# In GB, for the cards of which another size means another design.
_USUAL_MEMORY = {"h100": "80", "rtx2060": "6", "rtx3050": "8", "rtx3080": "10"}
# A virtual GPU: its card, letters for the board, the slices if it has some, its memory and its series. "H100XM-1-10C".
_VIRTUAL = re.compile(r"(.+?)( \d)? \d{1,3}([abcq](me)?)?")
_BOARD = r"(x[lms]?|dx?|[lp])?"


def architecture_of(name: str) -> str | None:
    """The name of the preset for this card, architecture or compilation target."""
    words = " ".join(_SAME_CHIP.sub("", _words(name)[0]).split())
    joined = words.replace(" ", "")
    found = _preset(_ARCHITECTURES, joined) or _preset(_CHIPS, joined)
    if not found and (virtual := _VIRTUAL.fullmatch(words)):
        return _preset(_CHIPS, virtual[1].replace(" ", ""), f"(grid)?({{}}){_BOARD}")
    return found


def card_of(name: str) -> str | None:
    """One spelling for all the names of a card, or None where `name` is only that of an architecture."""
    words, memory = _words(name)
    card = words.replace(" ", "")
    if not card or _preset(_ARCHITECTURES, card, "({})[a-z]*"):  # "hopper-mma-sync" is one too
        return None
    if memory and ("mig" in words.split() or memory[0] != _USUAL_MEMORY.get(card, memory[0])):
        return f"{card}-{memory[-1]}gb"
    return card


def _preset(patterns: dict[str, str], name: str, frame: str = "{}") -> str | None:
    return next((preset for preset, pattern in patterns.items() if re.fullmatch(frame.format(pattern), name)), None)


def _words(name: str) -> tuple[str, list[str]]:
    """The words that tell cards apart, and the sizes of memory among them."""
    name = name.lower().partition(":")[0]  # ROCm lists a target's features after colons
    name = name.rpartition("[")[2].removesuffix("]")  # and, as lspci does, a card in brackets after its chip
    words = re.sub(r"(?<=\d)(?=sxm|pcie|nvl)", " ", re.sub(r"[-_.()\s]+", " ", name.replace("compute", "sm")))
    return _SAME_CARD.sub("", " ".join(_MEMORY.sub("", words).split())), [size for size, _ in _MEMORY.findall(words)]
