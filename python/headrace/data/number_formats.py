"""A cell's number or date as a spreadsheet shows it, by its format code (ECMA-376, 18.8.31)."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

# Excel takes these two from the system. They are shown as in the United States.
_SYSTEM_DATES = {"mm-dd-yy": "m/d/yyyy", "m/d/yy h:mm": "m/d/yyyy h:mm"}
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^]]*]|general|am/pm|a/p|y+|m+|d+|h+|s+|e[-+]|[0#?]|.', re.IGNORECASE
)
_SECTION = re.compile(r';(?=(?:[^"]*"[^"]*")*[^"]*$)')
_PLACES = ("0", "#", "?")
_NAMES = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_DAY_ZERO = datetime(1899, 12, 30)


def _literal(token: str) -> str:
    if token[0] == "[":  # A colour or a locale, which may bring a currency's sign.
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": " ", "*": ""}.get(token[0], token)


def show_number(value: float, code: str) -> str:
    """With no format, or one with fractions, exponents or conditions, it keeps its 15 digits."""
    plain = f"{value:.15G}"
    sections = _SECTION.split(code[:255])
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens = _TOKEN.findall(sections[index])
    if "general" in map(str.lower, tokens) and not re.search(r"\[[<>=]", code):
        plain = plain.lstrip("-") if index == 1 else plain
        return "".join(plain if t.lower() == "general" else _literal(t) for t in tokens)
    if abs(value) >= 1e30 or any(re.match(r"e[-+]|\[[<>=]|[/@]", t, re.I) for t in tokens):
        return plain
    point = tokens.index(".") if "." in tokens else len(tokens)
    places = [at for at, token in enumerate(tokens) if token in _PLACES]
    whole, decimals = [at for at in places if at < point], [at for at in places if at > point]
    commas = [at for at, token in enumerate(tokens) if token == "," and places and at > places[0]]
    thousands = sum(at > places[-1] for at in commas)
    number = Decimal(plain).scaleb(2 * tokens.count("%") - 3 * thousands)
    number = number.quantize(Decimal(1).scaleb(-len(decimals)), ROUND_HALF_UP, Context(prec=600))
    digits, _, fraction = f"{number.copy_abs():f}".partition(".")
    digits = digits.lstrip("0").zfill(sum(tokens[at] == "0" for at in whole))
    if len(commas) > thousands:
        digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
    fraction = fraction.rstrip("0")
    shown = ["" if at in commas else _literal(token) for at, token in enumerate(tokens)]
    for at in reversed(whole):  # The first place takes all the digits that are left.
        shown[at], digits = (digits, "") if at == whole[0] else (digits[-1:], digits[:-1])
    for at in decimals:
        shown[at], fraction = fraction[:1], fraction[1:]
    for at in places:
        shown[at] = shown[at] or {"0": "0" * (at > point), "#": "", "?": " "}[tokens[at]]
    if decimals and not whole:
        shown[point] = digits + "."
    return ("-" if number < 0 and not index else "") + "".join(shown)


def show_date(value: date | time | timedelta, code: str) -> str:
    """With no format, it is as in ISO 8601."""
    if isinstance(value, timedelta):
        moment = _DAY_ZERO + value
    elif isinstance(value, time):
        moment = datetime.combine(_DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    tokens = _TOKEN.findall(_SECTION.split(_SYSTEM_DATES.get(code, code[:255]))[0])
    units = [
        found[1] if (found := re.match(r"\[?([ymdhs])\1*]?$", t.lower())) else "" for t in tokens
    ]
    if not any(units):
        return str(value).removesuffix(" 00:00:00")
    if {"h", "s"}.intersection(units):  # A time is rounded to the last digit of its seconds.
        moment += timedelta(seconds=0.5 / 10 ** tokens.count("0"))
    hour = (moment.hour - 1) % 12 + 1 if re.search("am/pm|a/p", code, re.I) else moment.hour
    numbers = {"y": moment.year, "m": moment.month, "d": moment.day, "h": hour, "s": moment.second}
    shown, fraction = [], iter(f"{moment.microsecond:06}")
    for at, (token, unit) in enumerate(zip(tokens, units, strict=True)):
        before, after = "".join(units[:at]), "".join(units[at + 1 :])
        if token.lower() in _NAMES:
            shown.append(moment.strftime(_NAMES[token.lower()]))
        elif token.lower() == "mmmmm":
            shown.append(moment.strftime("%b")[0])
        elif token.lower() in ("am/pm", "a/p"):
            shown.append((token if len(token) == 3 else "AM/PM").split("/")[moment.hour >= 12])
        elif unit in _UNIT_SECONDS and token[0] == "[":
            elapsed = int((moment - _DAY_ZERO).total_seconds()) // _UNIT_SECONDS[unit]
            shown.append(str(elapsed).zfill(len(token) - 2))
        elif unit:  # Beside hours or seconds, an m is the minute.
            is_minute = unit == "m" and (before.endswith("h") or after.startswith("s"))
            shown.append(str(moment.minute if is_minute else numbers[unit]).zfill(len(token[:2])))
        else:
            shown.append(next(fraction, "0") if token == "0" else _literal(token))
    return "".join(shown)
