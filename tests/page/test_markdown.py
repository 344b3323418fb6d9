"""The page's Markdown, in a browser, against markdown-it."""

import random
import re
from importlib.resources import files

import pytest
from markdown_it import MarkdownIt

PAGE = files("oploom") / "server" / "page"

HELPERS = """async () => {
  const { MarkdownView } = await import("./markdown.js");
  window.MarkdownView = MarkdownView;
  window.render = (...texts) => {
    const root = document.createElement("div");
    const view = new MarkdownView(root);
    for (const text of texts) view.show(text);
    return root;
  };
  // The structure and the text, without what is only a matter of presentation.
  const outline = (node) => {
    const tag = node.localName;
    if (!tag) return node.data.replaceAll("<", "&lt;");
    if (tag === "figcaption") return "";
    if (tag === "pre") return `<pre>${JSON.stringify(node.textContent.trimEnd())}</pre>`;
    const inside = [...node.childNodes].map(outline).join("");
    const wraps = ["div", "figure", "body"].includes(tag);
    if (wraps || (tag === "p" && node.parentNode.localName === "li")) return ` ${inside} `;
    const alignment = (node.className || node.style.textAlign).replace("left", "");
    return `<${tag} ${node.href ?? node.start ?? alignment}>${inside}</${tag}>`;
  };
  window.outlines = ([text, html]) =>
    [render(text), new DOMParser().parseFromString(html, "text/html").body].map(outline);
}"""

DOCUMENTS = [
    "# One\n## Two ##\n###### Six\n####### seven\n#hashtag\n\nTitle\n===\n\nSub\n---\n\n* * *",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ *g **h** i* **j *k***, *l**m**n* **(o)**:",
    "snake_case_name, 2 * 3 * 4, a ~ b, **open, \\*plain\\*, C:\\dir and __init__.py",
    "`a*b*` ``a`b`` `` `c` `` `<b>` *`*`* and `unclosed",
    '[a](https://a.test/x_(y)) [*b*](http://b.test "title") <https://c.test> [1] [x] (y)',
    "[mail](mailto:a@b.test) [a [b] c](https://a.test) **[d](https://d.test/?a=1&b=2)**",
    "- a\n  - b\n    - c\n  - d\n- e\nlazy\n\nafter",
    "3. a\n\n   more\n\n4. b\n   - c\n   - d\n\n5. **e**: f\n\n- other",
    "1. Run:\n\n   ```sh\n   ls\n     -l\n\n   pwd\n   ```\n2. Done",
    "Steps:\n1) a\n2) b\n\n* c\n\t* d",
    "```python\ndef f():\n\treturn '*a*'\n\n# no heading\n```\ntext\n\n~~~\n```\n~~~",
    "````md\n```js\nx\n```\n````\n\n```\nnever closed\n- item",
    "Code:\n\n    x = 1\n\n      y = 2\n\nafter",
    "> a\n> b\n>\n> - c\n>\n> > d\n\n> e",
    "Before\n| a | b | c |\n|:--|:-:|--:|\n| *1* | `x\\|y` | 3 |\n| | 5 | 6 |\n\nafter",
    "a | b\n--- | ---\n1 | 2\n\nno | table\nat | all",
    "<b>bold</b> <script>alert(1)</script>\n\n<img src=x onerror=alert(1)> a < b && c > d",
    "a\r\nb\r\n\r\n- c\r\n- d\r\n\r\n```\r\ne\r\n```\r\n",
    "**粗体**和*斜体* 😀 **é**",
]

PIECES = [
    *["\n", "\n", "\n\n", " ", "  ", "    ", "\t", "a", "word", "- ", "* ", "1. ", "> ", "# "],
    *["*", "**", "_", "~~", "`", "```", "---", "|", "|-|", "[", "](", ")", "![", "\\", "<", ">"],
    *["https://a.test", "javascript:x", "<img src=x>", "\r\n", "===", "|a|\n|-|\n"],
]


@pytest.fixture(scope="module")
def page(browser):
    def serve(route):
        if name := route.request.url.rpartition("/")[2]:
            route.fulfill(path=PAGE / name)
        else:
            route.fulfill(body="<!doctype html>", content_type="text/html")

    page = browser.new_page()
    page.route("**", serve)
    page.goto("http://localhost/")
    page.evaluate(HELPERS)
    return page


def outlines(page, text, like=None):
    reference = MarkdownIt("js-default").render(like or text)
    found = page.evaluate("outlines", [text, reference])
    blocks = r" ?(</?(?:p|h\d|hr|[ou]l|li|pre|blockquote|t[a-z]+)\b[^>]*>) ?"
    prose = r"(?s)(<pre>.*?</pre>)|\s+"
    return [
        re.sub(blocks, r"\1", re.sub(prose, lambda match: match[1] or " ", each)).strip()
        for each in found
    ]


@pytest.mark.parametrize("text", DOCUMENTS)
def test_a_document_has_the_structure_that_markdown_it_gives(page, text):
    ours, theirs = outlines(page, text)
    assert ours == theirs


@pytest.mark.parametrize(
    ("text", "like"),
    [
        ("1. a\n  - b\n2. c", "1. a\n   - b\n2. c"),
        ("- a\n        - b", "- a\n  - b"),
        ("See https://a.test/x_y_(z).", "See <https://a.test/x_y_(z)>."),
        ("(**https://a.test**)", "(**<https://a.test>**)"),
        ("[https://a.test](https://b.test)", "[https://a.test](https://b.test)"),
        ("![cat](https://a.test/cat.png)", "[cat](https://a.test/cat.png)"),
        ("![](https://a.test/cat.png)", "<https://a.test/cat.png>"),
    ],
)
def test_what_models_write_is_read_as_they_mean_it(page, text, like):
    ours, theirs = outlines(page, text, like)
    assert ours == theirs


@pytest.mark.parametrize(
    "address",
    [
        "javascript:alert(1)",
        "JaVaScRiPt:x",
        "\x01javascript:x",
        "data:text/html,x",
        "//a.test",
        "/",
    ],
)
def test_an_address_that_is_not_for_the_web_stays_text(page, address):
    text = f"[a]({address}) ![b]({address}) <{address}>"
    shown = page.evaluate("text => render(text).firstChild.innerHTML", text)
    assert shown == text.replace("<", "&lt;").replace(">", "&gt;")


def test_any_text_streams_to_what_it_is_whole_and_makes_only_harmless_nodes(page):
    choose = random.Random(0).choices
    texts = DOCUMENTS + ["".join(choose(PIECES, k=30)) for _ in range(400)]
    script = """texts => texts.map((text) => {
      const whole = render(text);
      const streamed = render(...Array.from(text + " ", (_, end) => text.slice(0, end)), text);
      const nodes = [...whole.querySelectorAll("*")];
      return [whole.innerHTML, streamed.innerHTML, nodes.map((n) => n.protocol ?? n.localName)];
    })"""
    harmless = re.compile(
        r"https?:|mailto:|p|h\d|hr|[ou]l|li|em|strong|s|code|pre|fig\w+|span|button|blockquote"
        r"|div|table|thead|tbody|t[rhd]|:"
    )
    for text, (whole, streamed, kinds) in zip(texts, page.evaluate(script, texts), strict=True):
        assert streamed == whole, text
        assert all(harmless.fullmatch(kind) for kind in kinds), text


def test_a_selection_survives_the_next_words(page):
    script = """() => {
      const root = document.body.appendChild(document.createElement("div"));
      const view = new MarkdownView(root);
      view.show("```\\nfirst line");
      const text = root.querySelector("code").firstChild;
      getSelection().setBaseAndExtent(text, 0, text, 5);
      view.show("```\\nfirst line\\nsecond line\\n```\\nThat is all.");
      return getSelection().toString();
    }"""
    assert page.evaluate(script) == "first"


@pytest.mark.parametrize(
    "unit", ["*a ", "**a _b ", "[", "[a](", "](a ", "> ", "- ", "1. ", "|", "|-", " #", "http://("]
)
def test_a_model_stuck_in_a_loop_gives_a_shallow_tree(page, unit):
    script = """(unit) => {
      const line = unit.repeat(100_000 / unit.length);
      const depth = (node) => [...node.children].reduce((d, c) => Math.max(d, 1 + depth(c)), 0);
      const root = render(`${line}x${[...line].reverse().join("")}\\n${line} end`);
      return [depth(root), root.textContent.endsWith("end")];
    }"""
    depth, reaches_the_end = page.evaluate(script, unit)
    assert depth < 80 and reaches_the_end
