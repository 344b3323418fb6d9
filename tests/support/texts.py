"""Texts that tokenizers get wrong."""

TEXTS = [
    "Hello world! Why is the sky blue?",
    "12345 isn't\n\n  ok",
    " one leading space , and a trailing one ",
    "  two\tand a tab\r\nand a Windows line end",
    "naïve café, cafe\N{COMBINING ACUTE ACCENT}, \N{SOFT HYPHEN}\N{NO-BREAK SPACE}ß",
    "日本語 と 한국어",
    "🦙 and 👨\N{ZERO WIDTH JOINER}👩\N{ZERO WIDTH JOINER}👧",
    "a real \N{REPLACEMENT CHARACTER}, a \0 and <0x41>",
    "if a < b: print('<b>')",
    " ",
    "",
]
