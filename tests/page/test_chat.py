"""The chat page, in a browser, on a real server."""

import re

import pytest
from playwright.sync_api import expect
from support.serving import serving

from oploom.api import load

KEY = "open-sesame"

# Stands in for the server's next reply, so that a test decides what arrives, and when.
SCRIPT_REPLY = """() => {
  const real = fetch;
  const body = new ReadableStream({ start: (controller) => (window.wire = controller) });
  window.fetch = async (address, options) => {
    if (!address.includes("chat")) return real(address, options);
    window.fetch = real;
    options.signal.onabort = () => wire.error();
    return new Response(body);
  };
  window.send = (data) => {
    const bytes = new TextEncoder().encode(`data: ${data}\\n\\n`);
    for (let at = 0; at < bytes.length; at += 7) wire.enqueue(bytes.slice(at, at + 7));
  };
  window.say = (delta) => send(JSON.stringify({ choices: [{ delta }] }));
  window.finish = () => {
    send(JSON.stringify({ choices: [], usage: { completion_tokens: 9 } }));
    send("[DONE]");
  };
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(tiny_llama):
    with serving(tiny_llama, "--api-key", KEY) as server:
        yield server.url


@pytest.fixture
def stranger(browser, url):
    """A page that has no key. It must break no policy, and ask nothing of another site."""
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions) as context:
        page = context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent.url))
        page.goto(url)
        yield page
        assert faults == []


@pytest.fixture
def page(stranger):
    save_settings(stranger, {"API key": KEY, "Max tokens": "12", "Temperature": "0"})
    expect(stranger.locator("#model")).not_to_be_empty()
    return stranger


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message")


def save_settings(page, values):
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    button(page, "Save").click()


def ask(page, question):
    box(page).fill(question)
    box(page).press("Enter")


def sent_by(page, action):
    """The body of the request that `action` makes, once its reply has ended."""
    with page.expect_request("**/v1/chat/completions") as sent:
        action()
    expect(button(page, "Regenerate")).to_be_visible()
    return sent.value.post_data_json


def script_reply(page, *deltas):
    page.evaluate(SCRIPT_REPLY)
    ask(page, "Question")
    page.evaluate("deltas => deltas.forEach(say)", list(deltas))


def test_a_conversation_follows_its_settings_and_survives_a_reload(page, tiny_llama):
    button(page, "Settings").click()
    save_settings(page, {"System prompt": "Be brief.", "Temperature": "0.7", "Seed": "0"})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<b>é"}]
    options = {"max_tokens": 12, "temperature": 0.7, "seed": 0}
    first = sent_by(page, lambda: ask(page, "<b>é"))
    assert first.items() >= (options | {"messages": messages}).items() and "top_p" not in first
    expect(page.locator(".question")).to_have_text("<b>é")
    expect(page.locator(".note")).to_have_text(re.compile(r"Cut short.* 12 tokens .* tokens/s"))

    box(page).fill("Go on")
    page.reload()
    with load(tiny_llama, threads=1) as model:
        messages.append({"role": "assistant", "content": model.chat(messages, **options).text})
    messages.append({"role": "user", "content": "Go on"})
    second = sent_by(page, button(page, "Send").click)
    assert second == first | {"messages": messages}
    assert sent_by(page, button(page, "Regenerate").click) == second
    expect(page.get_by_role("article")).to_have_count(2)

    button(page, "New chat").click()
    assert sent_by(page, button(page, "Why is the sky blue?").click)["messages"][1:] == [
        {"role": "user", "content": "Why is the sky blue?"}
    ]


def test_a_key_is_asked_for_and_kept_only_in_the_tab(stranger):
    dialog = stranger.get_by_role("dialog")
    expect(dialog).to_contain_text("needs an API key")
    expect(stranger.get_by_label("API key")).to_be_focused()
    stranger.keyboard.press("Escape")
    ask(stranger, "Hello")
    expect(dialog).to_contain_text("needs an API key")
    save_settings(stranger, {"API key": "wrong"})
    expect(dialog).to_contain_text("did not accept")
    save_settings(stranger, {"API key": KEY, "Max tokens": "2"})
    assert sent_by(stranger, button(stranger, "Send").click)["messages"][0]["content"] == "Hello"
    assert KEY not in stranger.evaluate("JSON.stringify(localStorage)")


def test_an_error_loses_neither_the_question_nor_the_last_reply(page):
    ask(page, long := "x " * 2000)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(box(page)).to_have_value(long)
    expect(page.get_by_role("article")).to_have_count(0)

    sent_by(page, lambda: ask(page, "Hello"))
    ask(page, long)
    expect(page.get_by_role("alert")).to_contain_text("a new chat has more room")
    before = page.get_by_role("article").inner_text()
    page.context.set_offline(True)
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_role("article")).to_have_text(before, use_inner_text=True)


@pytest.mark.parametrize(
    ("ending", "note", "error"),
    [
        ("wire.close()", "Unfinished", "connection was lost"),
        ("""send('{"error": {"message": "The <b>engine died."}}')""", "Unfinished", "<b>engine"),
        ("document.querySelector('#stop').click()", "Stopped", None),
    ],
)
def test_a_reply_that_ends_early_is_kept(page, ending, note, error):
    script_reply(page, {"content": "So far 😀😀😀"})
    expect(page.locator(".answer")).to_have_text("So far 😀😀😀")
    page.evaluate(ending)
    expect(page.locator(".note")).to_have_text(note)
    expect(page.locator("#error")).to_have_text(re.compile(error or "^$"))
    assert sent_by(page, lambda: ask(page, "More"))["messages"][1]["content"] == "So far 😀😀😀"


def test_escape_before_a_reply_gives_the_question_back(page):
    script_reply(page)
    page.keyboard.type("Next")
    page.keyboard.press("Enter")
    page.keyboard.press("Shift+Enter")
    page.keyboard.press("Escape")
    expect(box(page)).to_have_value("Question\n\nNext\n")
    expect(button(page, "Send")).to_be_visible()


def test_a_new_chat_ends_the_reply(page):
    script_reply(page, {"content": "Old"})
    expect(page.locator(".answer")).to_have_text("Old")
    button(page, "New chat").click()
    assert len(sent_by(page, lambda: ask(page, "New"))["messages"]) == 1


def test_reasoning_folds_when_the_answer_starts_and_code_is_copied(page):
    script_reply(page, {"reasoning_content": "Let me think."})
    thoughts = page.get_by_text("Let me think.")
    expect(thoughts).to_be_visible()
    page.evaluate("say({content: 'Run:\\n```sh\\nls <a>\\n\\tpwd\\n```'})")
    expect(thoughts).to_be_hidden()
    page.get_by_text("Reasoning").click()
    page.evaluate("finish()")
    expect(page.get_by_role("status")).to_contain_text("Run:")
    expect(thoughts).to_be_visible()
    button(page.get_by_role("figure"), "Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "ls <a>\n\tpwd"


def test_a_reply_stays_text_and_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    markup = '<img src="x.png" onerror="alert(1)"><script>alert(1)</script>'
    wide = "w" * 200
    text = f"{markup}\n\n![a](http://localhost/a.png) {wide}\n```\n{wide}\n```\n|{wide}|\n|-|\n"
    script_reply(page, {"content": text})
    page.evaluate("finish()")
    expect(page.locator(".answer p").first).to_have_text(markup)
    expect(page.locator(".answer :is(img, script)")).to_have_count(0)
    widths = "[document.documentElement.scrollWidth, scroller.scrollWidth]"
    assert page.evaluate(widths) == [320, 320]


def test_a_burst_is_drawn_once_and_followed_until_the_reader_scrolls_up(page):
    script_reply(page, {"content": "Start\n\n"})
    expect(page.locator(".answer")).to_have_text("Start")
    burst = """async () => {
      const frame = () => new Promise(requestAnimationFrame);
      await frame();
      let draws = 0;
      new MutationObserver(() => draws++).observe(turns, { childList: true, subtree: true });
      for (let line = 0; line < 100; line++) say({ content: "line\\n\\n" });
      await frame();
      await frame();
      return [draws, scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2];
    }"""
    assert page.evaluate(burst) == [1, True]
    page.evaluate("scroller.scrollTop -= 20")
    assert page.evaluate(burst) == [1, False]


def test_the_page_works_under_a_prefix(page, url):
    def proxy(route):
        path = route.request.url.removeprefix(url)
        if path.startswith("/llm/"):
            route.fulfill(response=route.fetch(url=url + path.removeprefix("/llm")))
        else:
            route.abort()

    page.route("**", proxy)
    page.goto(f"{url}/llm/")
    sent_by(page, lambda: ask(page, "Hello"))
    expect(page.locator(".note")).to_contain_text("tokens/s")
