import time
import tracemalloc
from datetime import datetime

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.llm.text import sandbox
from comfy_sear.llm.text.chat import ChatTemplate
from support import ROOT, write_file

TEMPLATES = ROOT / ".dev" / "llama.cpp" / "models" / "templates"
CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ECHO = "{{ messages | map(attribute='content') | join }}"  # without which a template would be refused
PROMPT = ' A "fox" & <b>{{ 狐 }}</b>, 100%\n'


@pytest.fixture
def template(tmp_path):
    def template(source, controls=CONTROL):
        def configure(writer):
            writer.add_tokenizer_model("gpt2")
            writer.add_token_list([*controls, "a"])
            writer.add_token_types([3] * len(controls) + [1])
            writer.add_bos_token_id(0)
            writer.add_eos_token_id(1)
            if source is not None:
                (writer.add_string if isinstance(source, str) else writer.add_uint32)("tokenizer.chat_template", source)

        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return ChatTemplate(GGUFFile(write_file(path, {}, "llama", configure)))

    return template


def transformers_text(source, prompt, thinking, system=None, earlier=()):
    """What apply_chat_template gives, without the need for a tokenizer."""
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate([*earlier, prompt])]
    variables = {"enable_thinking": thinking, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], chat_template=source, add_generation_prompt=True, **variables)[0][0]


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "HuggingFaceTB-SmolLM3-3B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "meta-llama-Llama-3.2-3B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "unsloth-mistral-Devstral-Small-2507",
        "google-gemma-4-31B-it",
    ],
)
def test_real_templates_render_as_in_transformers(template, name):
    if not TEMPLATES.is_dir():
        pytest.skip("`scripts/dev.py test` fetches llama.cpp's templates")
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    chat = template(source)
    for arguments in [(PROMPT, False), (PROMPT, True, "Be brief."), ("word " * 250_000, False)]:
        assert chat.applied(*arguments) == transformers_text(source, *arguments)
    turns = 10 if "gemma-4" in name else 100  # it looks through all earlier messages for each
    later = (PROMPT, True, "Be brief.", ["Hi", "<think>\nA greeting.\n</think>\n\nHello."] * turns)
    assert chat.applied(*later) == transformers_text(source, *later)


@pytest.mark.parametrize(
    "source",
    [
        CHATML,
        "  {% if enable_thinking %}\n{{ bos_token }}\n  {% endif %}\n{{ eos_token }}{{ tools }}",
        "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}{% break %}{% endif %}{{i}}{% endfor %}",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        "{% generation %}{{ messages[-1].content[::-1] | trim }}{% endgeneration %}",
        "{% set n = namespace(a=1) %}{% for k, v in messages[0].items() %}{% set n.a = n.a * 3 %}{% endfor %}{{ n.a }}",
        "{% macro m(a, b='-') %}{{ a ~ b }}{{ caller() }}{% endmacro %}{% call m(2 ** 3) %}in{% endcall %}",
        "{% set text | upper %}a\nb{% endset %}{% filter indent(2, true) %}{{ text }}{% endfilter %}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join('|') }}",
        "{{ messages | join(attribute='role') }}{{ '-'.join('a b'.split()) }}{{ 'aa'.replace('a', 'b', 1) }}",
        "{{ '<{}{x}>'.format(1, x=2) }}{{ '%s=%d' % ('a', 7 % 4) }}{{ '=' * 3 }}{{ missing | default('none') }}",
        "{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else loop.cycle(x, -x) }}{% endfor %}",
    ],
)
def test_the_dialect_is_that_of_transformers(template, source):
    source += ECHO
    assert template(source).applied(PROMPT, True, "Be brief.") == transformers_text(source, PROMPT, True, "Be brief.")


def test_the_date_is_available(template):
    assert template("{{ strftime_now('%Y') }}" + ECHO).applied("Hi", False) == f"{datetime.now().year}Hi"


def test_every_real_template_that_transformers_renders_is_within_the_limits(template):
    if not TEMPLATES.is_dir():
        pytest.skip("`scripts/dev.py test` fetches llama.cpp's templates")
    # These need a list of tools, in transformers too.
    paths = [path for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith(("tool_use", "firefunction-v2"))]
    assert len(paths) > 60
    for path in paths:
        assert "a copper pan" in template(path.read_text(encoding="utf-8")).applied("a copper pan", False), path.name


@pytest.mark.parametrize("source", [None, ""])
def test_without_a_template_the_format_is_chatml_if_the_vocabulary_has_its_tokens(template, source):
    for arguments in [(PROMPT, False), (PROMPT, True, "Be brief.")]:
        assert template(source).applied(*arguments) == transformers_text(CHATML, *arguments)
    assert template(source).applied("<|im_start|>user\nHi", False) is None
    assert "no chat template" in refusal(template(source, CONTROL[:-1]))


PARTS = "User: {% for part in messages[0].content %}{{ '#' if part.type == 'image' else part.text }}.{% endfor %}"


@pytest.mark.parametrize(
    "source, expected",
    [
        (PARTS, "User: #.#.Hi."),
        ("{{ messages[0].content }}", "##Hi"),
        ("{{ 'User: ' + messages[0].content }}", "User: ##Hi"),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", "##Hi"),
    ],
)
def test_a_template_places_the_images_if_it_can(template, source, expected):
    assert template(source).applied("Hi", False, images=["#", "#"]) == expected


def test_a_template_that_takes_only_lists_of_parts_gets_one(template):
    assert template(PARTS).applied("Hi", False) == "User: Hi."


def test_qwen_3_5s_template_places_images_as_in_transformers(template):
    if not TEMPLATES.is_dir():
        pytest.skip("`scripts/dev.py test` fetches llama.cpp's templates")
    source, marker = (
        (TEMPLATES / "Qwen3.5-4B.jinja").read_text(encoding="utf-8"),
        "<|vision_start|><|image_pad|><|vision_end|>",
    )
    parts = [{"type": "image"}, {"type": "text", "text": PROMPT}]
    assert template(source).applied(PROMPT, True, "Be brief.", images=[marker]) == transformers_text(
        source, parts, True, "Be brief."
    )


def test_a_system_prompt_that_the_template_drops_goes_before_the_prompt(template):
    chat = template("{% for m in messages if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% endfor %}")
    assert chat.applied("Hi", False, "Be brief.") == "[INST] Be brief.\nHi [/INST]"


def test_a_template_that_drops_earlier_turns_cannot_hold_a_conversation(template):
    chat = template("[INST] {{ messages[-1].content }} [/INST]")
    with pytest.raises(ModelFileError, match="leaves earlier turns out"):
        chat.applied("And you?", False, None, ["Hi", "Hello."])


@pytest.mark.parametrize("name", ["enable_thinking", "thinking"])
def test_thinking_reaches_the_template_under_either_name(template, name):
    chat = template(f"{ECHO}{{{{ '<think>' if {name} }}}}")
    assert [chat.applied("Hi", thinking) for thinking in (False, True)] == ["Hi", "Hi<think>"]


def test_a_prompt_in_the_chat_format_is_unchanged(template):
    plain, with_bos = template(CHATML), template("{{ bos_token }}" + CHATML)
    assert plain.applied("<|im_start|>user\nHi", False) is None
    assert [with_bos.applied(prompt, False) for prompt in ("<s>Hi", "<|im_start|>Hi")] == [None, None]
    for prompt in ("<s>Hi", "<|im_end|>", "What is <|im_start|>?"):
        assert plain.applied(prompt, False) == f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"


def refusal(chat):
    with pytest.raises(ModelFileError, match="turn use_default_template off") as caught:
        chat.applied("Hi", False)
    return caught.value.cause


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (7, "not text"),
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ missing.role }}", "'missing' is undefined"),
        ("{# nothing #}", "gives no text"),
        ("User: {{ messages[0].text }}", "leaves the prompt out"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        pytest.param("{{ " + "(" * 5000 + " }}", "recursion", id="nesting"),
        pytest.param("a" * (sandbox.MAX_SOURCE + 1), "longer than", id="length"),
    ],
)
def test_a_faulty_template_loads_and_fails_on_use(template, source, message):
    assert message in refusal(template(source))


def doubling(first, step):
    loop = f"{{% for i in range(27) %}}{{% set n.a = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(a={first}) %}}{loop}{{{{ n.a }}}}"


# Unchecked, most of these would take about 100 MB: enough to see, and too little to harm the machine.
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ 'a' * 10 ** 8 }}", "large a value"),
        ("{{ 10 ** 7 * [1] }}", "large a value"),
        ("{{ [s] * 10000 }}", "large a value"),
        ("{{ 9 ** 999999 }}", "large a number"),
        ("{{ range(10 ** 7) | list }}", "Range too big"),
        ("{{ 'a' | center(10 ** 8) }}", "No filter named 'center'"),
        ("{{ ['a'] | map('center', 10 ** 8) | list }}", "No filter named 'center'"),
        ("{{ lipsum(10 ** 4) }}", "undefined"),
        ("{{ 'a'.ljust(10 ** 8) }}", "unsafe"),
        ("{{ 'a' | indent(10 ** 8) }}", "large a value"),
        ("{{ [1] | tojson(indent=10 ** 8) }}", "large a value"),
        ("{{ s[:5000] | list | tojson(separators=(s, s)) }}", "large a value"),
        ("{{ '%100000000d' % 1 }}", "formats"),
        ("{{ '%100000000d' is odd }}", "bad operand"),
        ("{{ '{:100000000}'.format(1) }}", "formats"),
        ("{{ ('{0}' * 10000).format(s) }}", "large a value"),
        ("{{ strftime_now('%999Y' * 10000) }}", "large a value"),
        ("{{ s.replace('', s) }}", "large a value"),
        ("{{ s | replace('a', s) }}", "large a value"),
        ("{{ s.join(s) }}", "large a value"),
        ("{{ s | join(s) }}", "large a value"),
        ("{{ s[:5000] | map(attribute='x', default=s) | join }}", "large a value"),
        ("{{ [[s]] | sort(attribute='0,' * 10000 ~ '0') }}", "too much work"),
        ("{{ s | map('replace', 'a', s) | list }}", "too much work"),
        ("{{ (s * 10).rfind(s * 5) }}", "too much work"),
        ("{{ (s * 5) | trim(s * 5) }}", "too much work"),
        ("{{ s | select('in', s) | list }}", "too much work"),
        ("{% for a in s %}{{ s }}{% endfor %}", "too much work"),
        ("{% for a in range(50) %}{{ s }}{% endfor %}", "large a value"),
        ("{% for a in s %}{% for b in range(10000) %}{% endfor %}{% endfor %}", "too much work"),
        ("{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(22) }}", "too much work"),
        (doubling("'a'", "n.a + n.a"), "large a value"),
        (doubling("'a'", "n.a ~ n.a"), "large a value"),
        (doubling("1", "[n.a, n.a]"), "large a value"),
        (doubling("2", "n.a * n.a"), "large a number"),
    ],
)
def test_a_greedy_template_is_stopped_before_it_takes_the_memory(template, monkeypatch, source, message):
    monkeypatch.setattr(sandbox, "BUDGET", sandbox.BUDGET // 8)
    monkeypatch.setattr(sandbox, "MAX_VALUE", sandbox.MAX_VALUE // 8)
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 60)
    chat = template("{% set s = 'a' * 10000 %}" + source)
    tracemalloc.start()
    try:
        assert message in refusal(chat)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(("{{a" + "+a" * 60 + "}}") * 496, id="symbols"),
        pytest.param("{{[" + ",".join(f"v{at}" for at in range(2400)) + "]}}" + "{%if a%}{%endif%}" * 700, id="names"),
    ],
)
def test_a_template_that_would_compile_for_long_is_refused_first(template, source):
    chat, start = template(source), time.thread_time()
    assert "words and symbols" in refusal(chat) and time.thread_time() - start < sandbox.MAX_SECONDS


def test_the_time_limit_holds_while_compiling(template, monkeypatch):
    compiled = []
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    monkeypatch.setattr(sandbox._Environment, "_compile", lambda *arguments: compiled.append(arguments))
    nested = "{% macro m() %}" * 60 + "{{ a }}" * 2000 + "{% endmacro %}" * 60
    assert "too much work" in refusal(template(nested)) and not compiled


def test_a_slow_template_is_stopped(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    assert "too much work" in refusal(template("{% for i in range(50000) %}a{% endfor %}"))
