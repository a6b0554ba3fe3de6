"""The World tokenizer as an export carries it, in transformers."""

from dataclasses import replace

import numpy as np
import transformers

from gradgate.data.chat.chat import chat_for
from gradgate.models import read_source
from gradgate.tokenization.tokenizer import tokenizer_for
from gradgate.tokenization.world import world_vocabulary
from tests.gradgate_.chats import messages
from tests.gradgate_.exports import export
from tests.gradgate_.fla_folders import write_fla
from tests.gradgate_.models import RWKV7
from tests.gradgate_.tokenizer_files import TEXT


def test_transformers_tokenises_an_export_as_we_do(tmp_path):
    base = write_fla(tmp_path / "fla", replace(RWKV7, vocab_size=65_536))
    source = read_source(base)
    ours = tokenizer_for(source, None)
    theirs = transformers.AutoTokenizer.from_pretrained(export(base, tmp_path / "out"))
    assert (theirs.eos_token_id, len(theirs)) == (0, 65_530)

    tokens = list(world_vocabulary().values())
    np.random.default_rng(0).shuffle(tokens)
    text = TEXT + b"".join(tokens).decode(errors="replace")
    assert (ids := theirs.encode(text)) == ours.encode(text).tolist()
    assert theirs.decode(ids) == text
    turns = messages("system", "Be brief.", "user", "Hi", "assistant", "Hello.", "user", "Why?")
    prompt = theirs.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    assert prompt == chat_for(source, ours).prompt(turns)
