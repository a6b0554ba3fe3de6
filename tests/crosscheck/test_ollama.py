"""Our GGUF files and Modelfiles, run by Ollama: its prompts, and what it computes from them."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.data.chat.chat import chat_for
from gradgate.export.modelfile import modelfile
from gradgate.export.text_side import text_side
from gradgate.models import read_source
from gradgate.tokenization.tokenizer import tokenizer_for
from tests.crosscheck.family_tokenizers import FAMILIES, write_family
from tests.crosscheck.ollama import ollama_at
from tests.crosscheck.test_family_templates import TEMPLATES
from tests.crosscheck.test_gguf import RWKV, TRANSFORMERS, tuned, tuned_hub_model
from tests.crosscheck.test_templates import STOCK
from tests.gradgate_.chats import TRIMMING, messages
from tests.gradgate_.exports import export, logits, trained_on_chats
from tests.gradgate_.hub_folders import FULL, SLIDING, write_hub_model
from tests.gradgate_.models import LLAMA, edit_json, random_weights, write_model
from tests.gradgate_.tokenizer_files import ADDS_BOS, TEXT, gemmas, with_tokenizer
from tests.gradgate_.torch_files import write_pth

pytestmark = pytest.mark.filterwarnings("ignore:GGUF cannot say|llama.cpp chooses|Ollama builds")

TOLERANCE = 8 * 2.0**-11  # of a log-probability, as it keeps keys and values in float16

# Each stock template's tokenizer. Tekken's adds a BOS, as Llama 3's does.
STOCKS = {name: stock.family for name, stock in TEMPLATES.items()}
STOCKS |= dict.fromkeys(("llama3", "llama3_1", "llama3_2"), "tekken")
STOCKS |= dict.fromkeys(("qwen2_5", "qwen3", "smollm2", "smollm3"), "qwen3_5")

TEXTS = [
    "Hi!",
    "\n Hello.\n",
    '\n a "{{ 7 }}"\r\n\r\n\n日本語 \t\n',
    "One.\n\nTwo 😀",
    "So?",
    "Ja",
    "?",
]
TURNS = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(TEXTS)]
SYSTEM = messages("system", " Be\n\nbrief. \n")
CHATS = [[*system, *TURNS[:count]] for system in ([], SYSTEM) for count in (1, 3, 7)]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_at(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@pytest.fixture(scope="module")
def any_model(tmp_path_factory):
    """Ollama loads a model to build a prompt, so all the stock templates share one."""
    folder = tmp_path_factory.mktemp("any")
    return export(write_model(folder / "base", LLAMA), folder / "any.gguf")


def assert_same_prompts(ollama, source, template=None):
    tokenizer = tokenizer_for(source, None)
    chat, bos = chat_for(source, tokenizer, template), tokenizer.spell(tokenizer.start_of_text)
    for turns in CHATS:
        theirs = tokenizer.encode("".join(bos) + ollama.prompt(turns)).tolist()
        assert tokenizer.spell(theirs) == tokenizer.spell(chat.prompt(turns))
        assert theirs == chat.prompt(turns)


@pytest.mark.parametrize("name", STOCKS)
def test_a_stock_template_gives_our_prompts(ollama, any_model, tmp_path, name):
    folder = write_family(tmp_path, FAMILIES[STOCKS[name]])
    files = {"tokenizer_config.json": (folder / "tokenizer_config.json").read_text()}
    source = replace(
        read_source(write_model(tmp_path / "base", replace(LLAMA, vocab_size=1024))),
        tokenizer=(folder / "tokenizer.json").read_text(),
        model_files=files | {"chat_template.jinja": (STOCK / f"{name}.jinja").read_text("utf-8")},
    )
    text = modelfile(any_model.name, text_side(source, tokenizer_for(source, None)), "llama")
    (path := any_model.with_name(name)).write_text(text)
    ollama.create(path)
    assert_same_prompts(ollama, source)


def created(ollama, model, out, **flags):
    ollama.create(export(model, out, **flags).with_name(f"{out.name}.Modelfile"))
    return read_source(model)


def test_rwkvs_form_with_its_stop_text_in_4_bits(ollama, tmp_path):
    model = write_pth(tmp_path / "model.pth", random_weights(replace(RWKV, vocab_size=65_536)))
    source = created(ollama, model, tmp_path / "my model.gguf", dtype="q4_0")
    assert_same_prompts(ollama, source)
    shown = ollama.ask("/api/show", model="ours")
    assert r'"\n\nUser:"' in shown["parameters"]
    assert shown["details"]["quantization_level"] == "Q4_0"


def test_the_plain_form_that_a_preset_learnt(ollama, tmp_path):
    run = trained_on_chats(tmp_path, "--preset", "llama-tiny", "--seq-len", 128)
    assert_same_prompts(ollama, created(ollama, run, tmp_path / "a.gguf"))


def test_a_runs_system_prompt_stands_in_for_a_missing_one(ollama, tmp_path):
    run = trained_on_chats(tmp_path, "--preset", "llama-tiny", "--system", 'Say """.')
    created(ollama, run, tmp_path / "a.gguf")
    assert ollama.prompt(TURNS[:1]) == 'System: Say """.\n\nUser: Hi!\n\nAssistant:'
    assert ollama.prompt(messages("system", "No.", "user", "Hi!")).startswith("System: No.\n\nUser")


def test_a_prompt_has_one_bos_and_any_text_of_the_template_survives(ollama, tmp_path):
    base = write_model(tmp_path / "base", LLAMA)
    edit_json(base / "tokenizer.json", post_processor=ADDS_BOS)
    odd = TRIMMING.replace("{{ bos_token }}", '{{ bos_token }}""" {{ "}} {{" }} \\ %s\u00a0\t\n')
    (template := tmp_path / "odd.jinja").write_text(odd, "utf-8")
    source = created(ollama, base, tmp_path / "a.gguf", chat_template=template)
    assert_same_prompts(ollama, source, template)
    tokenizer = tokenizer_for(source, None)
    ids = chat_for(source, tokenizer, template).prompt(TURNS)
    assert ids[:1] == tokenizer.start_of_text
    assert ollama.chat(TURNS, tokens=1)["prompt_eval_count"] == len(ids)


def assert_same_next_tokens(ollama, model, texts):
    tokenizer, errors = tokenizer_for(created(ollama, model, model / "a.gguf"), None), []
    for text in texts:
        ids = [*tokenizer.start_of_text, *tokenizer.encode(text)]
        count, theirs = ollama.next_token(text)
        assert count == len(ids)
        if theirs:
            ours = np.sort(logits(model, ids)[-1])[::-1]
            errors.append(np.abs(ours[:5] - np.logaddexp.reduce(ours) - theirs).max())
    print(f"log-probabilities {max(errors):.1e} after {len(errors)} texts")
    assert max(errors) < TOLERANCE


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "llama3", "qwen2", "qwen3", "phi3-short", "qwen3.5", "ministral3"),
        *("ministral3-as-published", "olmo3-as-published"),
    ],
)
def test_a_family_gives_our_next_tokens(ollama, tmp_path, name):
    model = (
        tuned(tmp_path, *TRANSFORMERS[name])
        if name in TRANSFORMERS
        else tuned_hub_model(tmp_path, name)
    )
    text = "The quick brown fox jumps over the lazy dog, again and again, and then some more."
    assert_same_next_tokens(ollama, model, [text[:n] for n in range(10, len(text), 10)])


@pytest.mark.filterwarnings("ignore:Ollama starts a prompt")
@pytest.mark.parametrize("family", ["gemma3", "gemma4_unified"])
def test_so_does_gemma_within_its_window_which_ollama_makes_a_token_wider(ollama, tmp_path, family):
    sizes = {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL], "sliding_window": 200}
    sizes |= {"query_pre_attn_scalar": 16} if family == "gemma3" else {}
    base = write_hub_model(tmp_path / "base", family, vocab_size=704, **sizes)
    texts = [TEXT[:count] for count in (9, 20, 40, 80)]
    assert_same_next_tokens(ollama, with_tokenizer(base, gemmas()), texts)
