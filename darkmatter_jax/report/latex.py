"""Text and numbers as LaTeX that pdflatex compiles with no package."""

import decimal
import re
import unicodedata
from collections.abc import Mapping, Sequence

Symbols = Mapping[str, str]
"""From names to the LaTeX that stands for them."""

# Without booktabs, these draw its rules.
_RULES = "\n".join(
    rf"\providecommand{{\{name}}}{{\noalign{{\vskip {above}ex\hrule height {height}em\vskip {below}ex}}}}%"
    for name, above, height, below in (
        ("toprule", 0, 0.08, 0.65),
        ("midrule", 0.4, 0.05, 0.65),
        ("bottomrule", 0.4, 0.08, 0),
    )
)
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi {o} pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega"
)
_OTHER_SIGNS = (
    "ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega ϵepsilon ϑvartheta ϕphi ϱvarrho ϖvarpi ℓell "
    "×times ·cdot ±pm ÷div ≤leq ≥geq ≠neq ≈approx ∼sim ∞infty ∂partial ∇nabla √surd ∑Sigma ∆Delta →to ←gets ∈in ∗ast"
)
_MATH = (
    {chr(ord("α") + position): f"\\{name}" for position, name in enumerate(_GREEK.split())}
    | {entry[0]: f"\\{entry[1:]}" for entry in _OTHER_SIGNS.split()}
    | {capital: f"\\mathrm{{{latin}}}" for capital, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)}
    | {"ο": "o", "−": "-", "′": "'", "°": r"^\circ"}
)
_TEXT = (
    {character: "\\" + character for character in "#$%&_{}"}
    # A bracket or star that opens a row would be read as an option of the line break before it.
    | {character: "{" + character + "}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}", "`": "{}`"}
    | {"–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''", "€": r"\texteuro{}", "£": r"\pounds{}"}
    | {letter: f"\\{name}{{}}" for letter, name in zip("ßæÆœŒøØłŁı", "ss ae AE oe OE o O l L i".split(), strict=True)}  # noqa: SIM905
)
# Each combining mark, with its command in text and in mathematics.
_ACCENTS = {
    "\u0300": ("`", "grave"),
    "\u0301": ("'", "acute"),
    "\u0302": ("^", "hat"),
    "\u0303": ("~", "tilde"),
    "\u0304": ("=", "bar"),
    "\u0305": ("=", "bar"),
    "\u0306": ("u", "breve"),
    "\u0307": (".", "dot"),
    "\u0308": ('"', "ddot"),
    "\u030a": ("r", "mathring"),
    "\u030b": ("H", "ddot"),
    "\u030c": ("v", "check"),
    "\u0327": ("c", "underline"),
}
_LETTER = re.compile(f"(.)([{''.join(_ACCENTS)}]*)", re.DOTALL)
_NUMBER = r"(?<![^\s(=])-?(?:[0-9]+(?:(?:,[0-9]{3})+(?:\.[0-9]+)?|(?:\.[0-9]+)?(?:e[+-][0-9]+)?)|inf)(?![\w-])"
_MOST_LEADING_ZEROS = 6


def _letter(letter: str, marks: str = "") -> str:
    if len(marks) == 1 and letter.isascii() and letter.isalpha():
        return f"\\{_ACCENTS[marks][0]}{{{letter}}}"
    if marks or letter in _MATH:
        symbol = _MATH.get(letter) or f"\\mbox{{{_letter(letter)}}}"
        for mark in marks:
            symbol = f"\\{_ACCENTS[mark][1]}{{{symbol}}}"
        return f"\\ensuremath{{{symbol}}}"
    if letter in _TEXT:
        return _TEXT[letter]
    if letter.isspace():
        return " "
    if letter.isascii() and letter.isprintable():
        return letter
    if (plain := unicodedata.normalize("NFKC", letter)) != letter:
        script = {"<sub>": r"\textsubscript", "<super>": r"\textsuperscript"}
        return f"{script.get(unicodedata.decomposition(letter).partition(' ')[0], '')}{{{escape(plain)}}}"
    # The standard fonts lack it, and its code keeps two such names apart.
    return f"{{[U+{ord(letter):04X}]}}"


def escape(text: str) -> str:
    """LaTeX that prints this text as it is."""
    return "".join(_letter(*found) for found in _LETTER.findall(unicodedata.normalize("NFD", text)))


def _number(text: str) -> str:
    mantissa, _, exponent = text.partition("e")
    if text.endswith("inf"):
        return f"${text.removesuffix('inf')}\\infty$"
    if exponent and not -_MOST_LEADING_ZEROS <= int(exponent) < 0:
        return rf"${mantissa}\times10^{{{int(exponent)}}}$"
    plain = f"{decimal.Decimal(text):f}" if exponent else text
    return f"${plain.replace(',', '{,}')}$" if plain.startswith("-") else plain


def _symbol(latex: str) -> str:
    r"""The user's own LaTeX. A bare ``\gamma`` or ``x_1`` means mathematics."""
    if not isinstance(latex, str):
        raise TypeError(f"`symbols` maps each name to a string of LaTeX, such as r'$\\gamma$', but holds {latex!r}.")
    is_bare = re.search(r"[\\_^]", latex) and not re.search(r"[$ ]|\\[(%&_]", latex)
    latex = re.sub(r"[^\0-\x7f]", lambda found: escape(found[0]), latex)
    return f"\\ensuremath{{{latex}}}" if is_bare else "{}" * latex.startswith(("[", "*")) + latex


def _typeset(text: str, symbols: Symbols, before: str, after: str) -> str:
    """Text with its numbers set, and a symbol for each name that stands between these two patterns."""
    names = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True))) or "(?!)"
    pieces = re.split(f"{before}({names}){after}|({_NUMBER})", text)
    kinds = (escape, lambda name: _symbol(symbols[name]), _number)
    return "".join(kinds[position % 3](piece) for position, piece in enumerate(pieces) if piece)


def _cell(text: str, symbols: Symbols) -> str:
    return "--" if text == "nan" else _typeset(text, symbols, r"(?<!\S)", r"(?![^\s\[,])")


def paragraph(text: str, symbols: Symbols) -> str:
    """A note. A name such as ``a`` is also a word, so it becomes a symbol only in quotes, lists and labels."""
    text = re.sub(r"(?<!\w)'([^'\s]+)'(?!\w)", lambda found: f"‘{found[1]}’", text)
    note = _typeset(text, symbols, r"(?:^|(?<=‘)|(?<=[:,] ))", r"(?=[’,.:])")
    return f"{{\\footnotesize\\raggedright {note}\\par}}"


def tabular(headers: Sequence[str], rows: Sequence[Sequence[str]], symbols: Symbols) -> str:
    """A table in the style of booktabs."""
    cells = [[_cell(text, symbols) for text in row] for row in (headers, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [" & ".join(map(str.ljust, row, widths, strict=True)) + r" \\" for row in cells]
    if headers:
        lines.insert(1, r"\midrule")
    opening = f"\\begin{{tabular}}{{l{'r' * (len(widths) - 1)}}}"
    return "\n".join([opening, r"\toprule", *lines, r"\bottomrule", r"\end{tabular}"])


def joined(parts: Sequence[str]) -> str:
    """Tables and notes, one below another."""
    return "\n".join([_RULES, "\n\n\\medskip\n".join(parts)])
